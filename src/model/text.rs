//! Text that comes from users: kept byte for byte, and made safe where it is shown.

use std::{borrow::Cow, ffi::OsStr, fmt, os::unix::ffi::OsStrExt, path::Path};

use serde::{Deserialize, Serialize};

/// An argument, variable or path. Linux does not require these to be UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct OsText(pub Vec<u8>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Stored> for OsText {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Text(text) => Self(text.into_bytes()),
            Stored::Bytes(bytes) => Self(bytes),
        }
    }
}

impl From<OsText> for Stored {
    fn from(text: OsText) -> Self {
        String::from_utf8(text.0).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
    }
}

impl From<&str> for OsText {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl AsRef<OsStr> for OsText {
    fn as_ref(&self) -> &OsStr {
        OsStr::from_bytes(&self.0)
    }
}

impl OsText {
    pub fn as_path(&self) -> &Path {
        Path::new(self)
    }

    /// Its size as `execve` counts it: with a terminator, and a pointer to it.
    pub fn execve_bytes(&self) -> usize {
        self.0.len() + 1 + size_of::<usize>()
    }

    /// The two halves of `NAME=value`.
    pub fn as_variable(&self) -> Option<(&OsStr, &OsStr)> {
        let at = self.0.iter().position(|&byte| byte == b'=').filter(|&at| at > 0)?;
        Some((OsStr::from_bytes(&self.0[..at]), OsStr::from_bytes(&self.0[at + 1..])))
    }
}

/// Safe for a terminal, and short enough for a message.
impl fmt::Display for OsText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 256;
        let shown = String::from_utf8_lossy(&self.0[..self.0.len().min(SHOWN)]);
        write!(f, "{}{}", printable(&shown), if self.0.len() > SHOWN { "..." } else { "" })
    }
}

/// Escapes whatever a terminal would obey rather than show.
pub fn printable(text: &str) -> Cow<'_, str> {
    let reorders = |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_unsafe = |c: char| c.is_control() || reorders(c);
    if !text.chars().any(is_unsafe) {
        return text.into();
    }
    let escape = |c: char| if is_unsafe(c) { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(escape).collect::<String>().into()
}

/// The rule for names of agents, resources and queues.
pub fn is_identifier(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    (1..=253).contains(&text.len()) && text.chars().all(allowed)
}

/// A key by which `node2` comes before `node10`.
pub fn natural_order(name: &str) -> Vec<(usize, String)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let key = |run: &[u8]| {
        (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.escape_ascii().to_string())
    };
    runs.map(key).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_storage() {
        for text in [OsText::from("é\n"), OsText(vec![b'a', 0xff]), OsText::default()] {
            let stored = serde_json::to_string(&text).unwrap();
            assert_eq!(serde_json::from_str::<OsText>(&stored).unwrap(), text);
        }
    }

    #[test]
    fn terminal_controls_are_escaped() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), "é\\u{1b}[2J\\n\\u{202e}");
    }
}
