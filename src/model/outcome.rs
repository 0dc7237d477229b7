//! What comes with a state: why it was entered, and how the command ended.

use serde::{Deserialize, Serialize};

use super::{LastLines, Reason};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// Of a failed attempt. The master keeps these in that attempt's last event alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_lines: Option<Box<LastLines>>,
}

impl Outcome {
    pub fn without_output(&self) -> Self {
        Self { last_lines: None, ..self.clone() }
    }

    pub fn because(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason: Some(reason), ..Self::with_message(message) }
    }

    pub fn with_message(message: impl Into<String>) -> Self {
        Self { message: Some(message.into()), ..Self::default() }
    }
}
