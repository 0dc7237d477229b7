//! The end of a failed attempt's output. The master stores it, so that it outlives the host.

use serde::{Deserialize, Serialize};

use super::{TailScanner, pb};

const MAX_LINES: u64 = 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastLines {
    pub stdout: String,
    pub stderr: String,
}

impl LastLines {
    /// Of each stream. With all that JSON may add, an update still fits in its journal's reserve.
    pub const MAX_BYTES: usize = 1500;

    /// `None` if there is no output.
    pub fn of(stdout: &[u8], stderr: &[u8]) -> Option<Box<Self>> {
        let lines = Self { stdout: last_text(stdout), stderr: last_text(stderr) };
        (lines != Self::default()).then(|| lines.into())
    }
}

/// Leaves out control characters, since the text may begin in the middle of an escape sequence.
fn last_text(output: &[u8]) -> String {
    let output = &output[output.len().saturating_sub(LastLines::MAX_BYTES)..];
    let start = TailScanner::new(MAX_LINES).find_start(output).unwrap_or(0);
    let mut text =
        String::from_utf8_lossy(&output[start..]).replace("\r\n", "\n").replace('\r', "\n");
    text.retain(|c| !c.is_control() || matches!(c, '\n' | '\t'));
    // A byte that is not UTF-8 has become three.
    text.split_off(text.ceil_char_boundary(text.len().saturating_sub(LastLines::MAX_BYTES)))
}

impl From<LastLines> for pb::LastLines {
    fn from(LastLines { stdout, stderr }: LastLines) -> Self {
        Self { stdout, stderr }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_the_last_twenty_lines_as_plain_text_and_never_too_long() {
        let numbers: String = (1..=30).map(|n| format!("{n}\r\n")).collect();
        let lines = LastLines::of(numbers.as_bytes(), b"\x1b[2J10%\r20%\0").unwrap();
        assert_eq!(lines.stdout, (11..=30).map(|n| format!("{n}\n")).collect::<String>());
        assert_eq!(lines.stderr, "[2J10%\n20%");
        assert_eq!(LastLines::of(&[0xff; 9000], b"").unwrap().stdout.len(), 1500);
        assert_eq!(LastLines::of(b"", b""), None);
    }
}
