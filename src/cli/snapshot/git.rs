//! What a snapshot asks of the `git` program.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

use super::manifest;

/// Lists the folders from which a repository borrows objects.
const ALTERNATES: &str = ".git/objects/info/alternates";
/// In a git hook, these would make every call act on the hook's repository.
const REPOSITORY_VARIABLES: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"];

/// The top of the work tree that `dir` is in.
pub fn work_tree_of(dir: &Path) -> Result<PathBuf> {
    Ok(fs_err::canonicalize(path_of(&rev_parse(dir, &["--show-toplevel"])?))?)
}

/// The files that git tracks or does not ignore, relative to `work_tree`. Some may have been
/// deleted, and a submodule or another repository within it is listed as one.
pub fn files(work_tree: &Path) -> Result<Vec<PathBuf>> {
    let listed = run(work_tree, &["ls-files", "-z", "--cached", "--others", "--exclude-standard"])?;
    Ok(listed.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(path_of).collect())
}

/// Makes `copy` a repository at the commit of `work_tree`, whose objects it borrows. A job that logs
/// its commit and diff then logs those of its submission, and `git clean -dx` spares the copy.
pub fn init_borrowing(copy: &Path, work_tree: &Path) -> Result<()> {
    let format = rev_parse(work_tree, &["--show-object-format"])?;
    let format = format!("--object-format={}", String::from_utf8_lossy(&format));
    run(copy, &["init", "--quiet", "--template=", &format])?;
    // This fails in a repository that has no commit yet.
    let Ok(commit) = rev_parse(work_tree, &["--verify", "--quiet", "HEAD"]) else { return Ok(()) };
    let commit = String::from_utf8_lossy(&commit);
    // A snapshot can expire before its copy, so the copy borrows from the same place if it can.
    let borrows_from_original = manifest::path(work_tree).exists()
        && fs_err::copy(work_tree.join(ALTERNATES), copy.join(ALTERNATES)).is_ok()
        && run(copy, &["cat-file", "-e", &commit]).is_ok();
    if !borrows_from_original {
        let objects = work_tree.join(path_of(&rev_parse(work_tree, &["--git-path", "objects"])?));
        fs_err::write(copy.join(ALTERNATES), quoted(&objects))?;
    }
    run(copy, &["update-ref", "--no-deref", "HEAD", &commit])?;
    run(copy, &["read-tree", "HEAD"]).map(drop)
}

/// As a C string, which is how git takes a path that may have a line break in it.
fn quoted(path: &Path) -> String {
    let escape = |&byte: &u8| match byte {
        b' '..=b'~' if !b"\"\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"\n", path.as_os_str().as_bytes().iter().map(escape).collect::<String>())
}

fn rev_parse(dir: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut line = run(dir, &[&["rev-parse"], arguments].concat())?;
    line.pop_if(|last| *last == b'\n');
    Ok(line)
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

fn run(dir: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut git = Command::new("git");
    git.arg("-C").arg(dir).args(arguments);
    for name in REPOSITORY_VARIABLES {
        git.env_remove(name);
    }
    let output = match git.output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => bail!("git is not installed"),
        output => output.context("cannot run git")?,
    };
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "git: {}", complaint.trim().trim_start_matches("fatal: "));
    Ok(output.stdout)
}
