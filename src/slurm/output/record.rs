//! What `scontrol show` prints of one job, node or partition: lines of `Key=Value`.

use std::io;

use crate::{cli::output::print::print_line, model::printable};

/// Empty lines are left out.
pub fn print(lines: &[String], is_oneliner: bool) -> io::Result<()> {
    let lines: Vec<_> =
        lines.iter().filter(|line| !line.is_empty()).map(|l| printable(l)).collect();
    print_line(if is_oneliner { lines.join(" ") } else { lines.join("\n   ") + "\n" })
}

pub fn or_null(text: String) -> String {
    if text.is_empty() { "(null)".to_owned() } else { text }
}

/// Such as `200M` or `2G`.
pub fn memory(mib: u64) -> String {
    match mib {
        0 => "0".to_owned(),
        _ if mib.is_multiple_of(1024) => format!("{}G", mib / 1024),
        _ => format!("{mib}M"),
    }
}

/// Amounts of "trackable resources". Those that are 0 are left out.
pub struct Tres {
    pub cpus: u64,
    pub mib: u64,
    pub nodes: u64,
    pub gpus: u64,
}

impl Tres {
    pub fn parts(&self) -> Vec<String> {
        let Self { cpus, mib, nodes, gpus } = *self;
        let all = [
            format!("cpu={cpus}"),
            format!("mem={}", memory(mib)),
            format!("node={nodes}"),
            format!("billing={cpus}"),
            format!("gres/gpu={gpus}"),
        ];
        all.into_iter().filter(|part| !part.ends_with("=0")).collect()
    }

    pub fn text(&self) -> String {
        self.parts().join(",")
    }
}
