//! Reads the text files that the kernel driver keeps under `/proc/driver/nvidia`.

use std::path::Path;

/// The value in the line `NAME: VALUE`.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

/// The value of one of the kernel module's numeric parameters.
pub fn parameter(driver_root: &Path, name: &str) -> Option<u32> {
    let text = std::fs::read_to_string(driver_root.join("proc/driver/nvidia/params")).ok()?;
    field(&text, name)?.parse().ok()
}
