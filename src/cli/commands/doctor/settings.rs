//! The check of the Debian package's settings file. systemd silently skips a line that it does not
//! understand, and with it flags such as `--fence`.

use std::io;

use super::finding::Finding;
use crate::image;

const FILE: &str = "/etc/default/berth";
/// The variables that the units read, besides those in [`image::FORWARDED_VARIABLES`].
const VARIABLES: [&str; 4] = ["BERTH_MASTER_FLAGS", "BERTH_AGENT_FLAGS", "BERTH_LOG", "BERTH_JOIN"];

struct Mistake {
    /// Completes the sentence "line N of FILE ...".
    problem: &'static str,
    remedy: &'static str,
}

pub fn check() -> Finding {
    let text = match fs_err::read_to_string(FILE) {
        Ok(text) => text,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Finding::skipped("the package");
        }
        Err(error) => {
            return Finding::failed(error.to_string(), "save it as UTF-8, readable by all");
        }
    };
    let mut is_continuation = false;
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if !is_continuation && let Some(Mistake { problem, remedy }) = find_mistake(line) {
            return Finding::failed(format!("line {number} of {FILE} {problem}"), remedy);
        }
        is_continuation = line.ends_with('\\');
    }
    Finding::ok(FILE)
}

fn find_mistake(line: &str) -> Option<Mistake> {
    let without_bom = line.trim_start_matches('\u{feff}');
    let (name, value) = line.split_once('=').unwrap_or((line, ""));
    if without_bom.is_empty() || without_bom.starts_with(['#', ';']) {
        None
    } else if without_bom != line {
        Some(Mistake {
            problem: "begins with a byte order mark, so systemd ignores it",
            remedy: "save the file without one",
        })
    } else if !VARIABLES.contains(&name.trim())
        && !image::FORWARDED_VARIABLES.contains(&name.trim())
    {
        Some(Mistake {
            problem: "sets nothing that Berth reads",
            remedy: "write BERTH_MASTER_FLAGS=\"...\" or BERTH_AGENT_FLAGS=\"...\"",
        })
    } else if value.contains(" #") {
        Some(Mistake {
            problem: "ends in a comment, which systemd takes for flags",
            remedy: "put the comment on a line of its own",
        })
    } else {
        None
    }
}
