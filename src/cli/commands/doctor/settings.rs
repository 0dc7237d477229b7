//! The check of the package's settings. systemd passes over a line that it does not understand, and
//! with it over flags such as `--fence`.

use std::io;

use super::Finding;
use crate::image;

const FILE: &str = "/etc/default/berth";
/// Besides those that say how to reach a registry.
const NAMES: [&str; 4] = ["BERTH_MASTER_FLAGS", "BERTH_AGENT_FLAGS", "BERTH_LOG", "BERTH_JOIN"];

pub fn check() -> Finding {
    match fs_err::read_to_string(FILE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Finding::skipped("the package"),
        Err(error) => {
            Finding::failed(format!("{error}\n  help: save it as UTF-8, readable by all"))
        }
        Ok(text) => match first_mistake(&text) {
            Some((line, mistake)) => Finding::failed(format!("line {line} of {FILE} {mistake}")),
            None => Finding::ok(FILE),
        },
    }
}

fn first_mistake(text: &str) -> Option<(usize, &'static str)> {
    let mut is_continued = false;
    (1..).zip(text.lines().map(str::trim)).find_map(|(number, line)| {
        let bare = line.trim_start_matches('\u{feff}');
        let (name, value) = line.split_once('=').unwrap_or((line, ""));
        let mistake = if std::mem::replace(&mut is_continued, line.ends_with('\\')) || bare.is_empty() || bare.starts_with(['#', ';']) {
            return None;
        } else if bare != line {
            "begins with a byte order mark, so systemd ignores it\n  help: save the file without one"
        } else if !NAMES.contains(&name.trim()) && !image::VARIABLES.contains(&name.trim()) {
            "sets nothing that Berth reads\n  help: write BERTH_MASTER_FLAGS=\"...\" or BERTH_AGENT_FLAGS=\"...\""
        } else if value.contains(" #") {
            "ends in a comment, which systemd takes for flags\n  help: put the comment on a line of its own"
        } else {
            return None;
        };
        Some((number, mistake))
    })
}
