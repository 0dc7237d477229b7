//! Checks that the kernel is new enough for Berth.

use super::Error;

const OLDEST_SUPPORTED: (u32, u32) = (5, 14);

/// Returns the kernel's release, as `uname -r` prints it.
pub fn check_kernel() -> Result<String, Error> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    if version < OLDEST_SUPPORTED {
        let (major, minor) = OLDEST_SUPPORTED;
        return Err(Error::OldKernel { release, major, minor });
    }
    Ok(release)
}
