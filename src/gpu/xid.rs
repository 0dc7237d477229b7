//! What each of the driver's XID errors means for a GPU and its task.

use std::str::FromStr;

const OF_APPLICATION: [u64; 11] = [8, 11, 13, 25, 31, 32, 43, 45, 68, 69, 94];
const OF_HARDWARE: [u64; 17] =
    [46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158];

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum XidAction {
    /// Note it on the task.
    Task,
    /// Note it on the GPU.
    Gpu,
    Quarantine,
    Ignore,
}

/// An operator's change to the table, such as `63=quarantine`.
#[derive(Clone, Copy, Debug)]
pub struct XidRule(u64, XidAction);

impl FromStr for XidRule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rule = text.split_once('=').and_then(|(n, action)| {
            Some(Self(n.trim().parse().ok()?, action.trim().parse().ok()?))
        });
        rule.ok_or("expected a number, `=`, and one of task, gpu, quarantine or ignore")
    }
}

impl XidAction {
    pub fn of(number: u64, rules: &[XidRule]) -> Self {
        match rules.iter().rfind(|rule| rule.0 == number) {
            Some(rule) => rule.1,
            None if OF_APPLICATION.contains(&number) => Self::Task,
            None if OF_HARDWARE.contains(&number) => Self::Quarantine,
            None => Self::Gpu,
        }
    }
}
