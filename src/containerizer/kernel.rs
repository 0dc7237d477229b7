//! The oldest kernel that Berth runs on.

use super::Error;

pub const OLDEST: (u32, u32) = (5, 14);

/// Gives the release, as `uname -r` would.
pub fn check_kernel() -> Result<String, Error> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) {
        version if version < OLDEST => Err(Error::OldKernel(release)),
        _ => Ok(release),
    }
}
