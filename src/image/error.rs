//! Constructors for the errors of a pull, all of which are `io::Error`.

use std::{fmt::Display, io};

/// For `map_err`: puts `subject` before the error's message, and keeps its kind.
pub fn with_context(subject: impl Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{subject}: {error}"))
}

/// The image, or a server's answer, is not acceptable. Retrying will not help.
pub fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

pub fn too_large(limit: u64) -> io::Error {
    invalid(format!(
        "unpacked, it takes more than {} MiB\n  help: raise the agent's --max-image",
        limit >> 20
    ))
}
