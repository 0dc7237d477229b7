//! What each of the driver's XID errors means for a GPU and its task.

use std::str::FromStr;

/// The XIDs that a task's own bug causes. The GPU stays usable.
const APPLICATION_XIDS: [u64; 11] = [8, 11, 13, 25, 31, 32, 43, 45, 68, 69, 94];
/// The XIDs after which the GPU needs a reset, a reboot or repair.
const HARDWARE_XIDS: [u64; 17] =
    [46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158];

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum XidAction {
    /// Add a note to the task that holds the GPU.
    Task,
    /// Add a note to the GPU, which stays usable.
    Gpu,
    Quarantine,
    Ignore,
}

/// An operator's override of the action for one XID, such as `63=quarantine`.
#[derive(Clone, Copy, Debug)]
pub struct XidRule {
    number: u64,
    action: XidAction,
}

impl FromStr for XidRule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected a number, `=`, and one of task, gpu, quarantine or ignore";
        let (number, action) = text.split_once('=').ok_or(FORM)?;
        Ok(Self {
            number: number.trim().parse().map_err(|_| FORM)?,
            action: action.trim().parse().map_err(|_| FORM)?,
        })
    }
}

impl XidAction {
    /// The action for an XID. Of several rules for it, the last wins.
    pub fn of(number: u64, rules: &[XidRule]) -> Self {
        match rules.iter().rfind(|rule| rule.number == number) {
            Some(rule) => rule.action,
            None if APPLICATION_XIDS.contains(&number) => Self::Task,
            None if HARDWARE_XIDS.contains(&number) => Self::Quarantine,
            None => Self::Gpu,
        }
    }
}
