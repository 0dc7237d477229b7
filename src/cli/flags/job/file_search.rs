//! Looks for files without hanging on a dead file server.

use std::{
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx},
    process::{Pid, PidfdFlags, pidfd_open},
};

const TIMEOUT: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// Whether it is certain that none of `paths` is a file.
pub fn lacks_all(paths: &[PathBuf]) -> bool {
    !paths.iter().any(|path| is_cached_file(path).unwrap_or(false))
        && child_finds_none(paths).unwrap_or(false)
}

/// Asks only the kernel's cache, which is quick and usually enough.
fn is_cached_file(path: &Path) -> io::Result<bool> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let file = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED)?;
    let status = statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)?;
    Ok(FileType::from_raw_mode(status.stx_mode.into()).is_file())
}

/// A thread would not do, because a stuck look-up ends only with its process. Until then, the
/// kernel makes a task that needs the same path wait behind it, where no signal ends the wait.
fn child_finds_none(paths: &[PathBuf]) -> io::Result<bool> {
    let mut child = Command::new("/bin/sh")
        .args(["-c", r#"for path; do [ ! -f "$path" ] || exit; done"#, "sh"])
        .args(paths)
        .env_clear()
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let exit = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    if poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&TIMEOUT)) != Ok(1) {
        child.kill()?;
        return Err(io::ErrorKind::TimedOut.into());
    }
    Ok(child.wait()?.success())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_is_found() {
        let dir = tempfile::tempdir().unwrap();
        let [file, missing] = ["a $(file)", "missing"].map(|name| dir.path().join(name));
        std::fs::write(&file, "").unwrap();
        let no_files = [missing.clone(), dir.path().to_owned()];
        assert!(lacks_all(&no_files));
        assert!(lacks_all(&[]));
        assert!(!lacks_all(&[missing.clone(), file.clone()]));
        assert!(!child_finds_none(&[file, missing]).unwrap());
    }
}
