//! Changes a task so that it runs in a snapshot.

use std::{
    env,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::contents::Contents;
use crate::{
    cli::{flags::job::escape_percent, output::print::say},
    model::{OsText, TaskSpec, Volume},
};

pub struct Redirection<'a> {
    pub work_tree: &'a Path,
    /// Where the task would have run, relative to the work tree.
    pub workdir: &'a Path,
    pub snapshot: &'a Path,
    pub contents: &'a Contents,
}

impl Redirection<'_> {
    pub fn apply(&self, task: &mut TaskSpec) {
        self.warn_of_originals(task);
        let original = within(self.work_tree, self.workdir);
        let workdir = within(self.snapshot, self.workdir);
        // Logs go where they would have gone. Joining leaves an absolute path as it is.
        for pattern in task.output_file.iter_mut().chain(&mut task.error_file) {
            *pattern = text(escape_percent(&original).join(pattern.as_path()));
        }
        if task.image.is_some() {
            let path = text(self.snapshot);
            task.volumes.push(Volume { source: path.clone(), target: path, is_read_only: false });
        } else if let Some(search_path) = self.python_path(task) {
            set_variable(task, "PYTHONPATH", &search_path);
        }
        set_variable(task, "PWD", workdir.as_ref());
        set_variable(task, "BERTH_SNAPSHOT_SOURCE", original.as_ref());
        task.workdir = text(workdir);
    }

    /// `PYTHONPATH=$PWD` is common, and would have the job import the files that are being edited.
    fn python_path(&self, task: &TaskSpec) -> Option<std::ffi::OsString> {
        let mut variables = task.environment.iter().filter_map(OsText::as_variable);
        let (_, dirs) = variables.rfind(|(name, _)| *name == "PYTHONPATH")?;
        env::join_paths(env::split_paths(dirs).map(|dir| self.copy_of(&dir).unwrap_or(dir))).ok()
    }

    fn copy_of(&self, path: &Path) -> Option<PathBuf> {
        let real = Some(path).filter(|path| path.is_absolute())?.canonicalize().ok()?;
        let name =
            real.strip_prefix(self.work_tree).ok().filter(|_| self.contents.copies(&real))?;
        Some(within(self.snapshot, name))
    }

    fn warn_of_originals(&self, task: &TaskSpec) {
        let sources = task.volumes.iter().map(|volume| &volume.source);
        let mut paths = task.command.iter().chain(sources).map(OsText::as_path);
        if let Some(path) = paths.find(|path| self.contents.copies(path)) {
            say(format_args!(
                "warning: {} is the original, and not the snapshot's copy; a relative path in the \
                 command names the copy",
                path.display()
            ));
        }
    }
}

/// Unlike `join`, this adds no `/` for an empty `name`.
fn within(dir: &Path, name: &Path) -> PathBuf {
    dir.components().chain(name.components()).collect()
}

fn set_variable(task: &mut TaskSpec, name: &str, value: &OsStr) {
    task.environment.retain(|entry| entry.as_variable().is_none_or(|(found, _)| found != name));
    task.environment.push(OsText([name.as_bytes(), value.as_bytes()].join(&b'=')));
}

fn text(path: impl AsRef<Path>) -> OsText {
    OsText(path.as_ref().as_os_str().as_bytes().to_vec())
}
