//! `--mail-type`, which becomes `--notify`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::job_options::JobOptions;
use crate::{cli::output::print::say, model::NotifyOn};

const FOR_EACH_ELEMENT: &str = "ARRAY_TASKS";

pub fn notices(types: &str) -> Result<BTreeSet<NotifyOn>> {
    let mut wanted = BTreeSet::new();
    for kind in types.to_ascii_uppercase().split(',') {
        match kind {
            "BEGIN" => wanted.extend([NotifyOn::Start]),
            "END" => wanted.extend([NotifyOn::End]),
            "FAIL" | "TIME_LIMIT" | "INVALID_DEPEND" => wanted.extend([NotifyOn::Fail]),
            "ALL" => wanted.extend([NotifyOn::Start, NotifyOn::End]),
            "NONE" => return Ok(BTreeSet::new()),
            FOR_EACH_ELEMENT => {}
            "REQUEUE" | "STAGE_OUT" | "TIME_LIMIT_90" | "TIME_LIMIT_80" | "TIME_LIMIT_50" => {
                say(format_args!("warning: Berth ignores --mail-type={kind}"));
            }
            _ => bail!("expected BEGIN, END, FAIL, ALL or NONE"),
        }
    }
    Ok(wanted)
}

/// Whether an array is to give notice as if it were one job.
pub fn is_for_whole_array(options: &JobOptions) -> bool {
    !options.text("mail-type").unwrap_or_default().to_ascii_uppercase().contains(FOR_EACH_ELEMENT)
}
