//! Error handling for raw system calls.

use std::io;

/// Turns a negative result into the error in `errno`. Call it before anything else can change that.
pub fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
