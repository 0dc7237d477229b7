//! Makes a job's snapshot, and settles its fate once the master has answered.

use std::{
    fs::Permissions,
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::{Timestamp, tz::TimeZone};
use tempfile::TempDir;
use tokio::task::spawn_blocking;

use super::{
    contents::Contents,
    expiry::{self, PARTIAL_SUFFIX},
    git, manifest,
    redirect::Redirection,
    settings::Settings,
};
use crate::{
    cli::{client::Client, output::print::say},
    model::{JobId, JobSpec, TaskSpec},
};

const DEFAULT_STORE: &str = ".berth-snapshots";

pub struct Snapshot {
    path: PathBuf,
    store: PathBuf,
    keep: Duration,
}

impl Snapshot {
    /// Makes the copy, and changes `spec` to run there.
    pub async fn take_if_wanted(spec: &mut JobSpec) -> Result<Option<Self>> {
        if !std::mem::take(&mut spec.wants_snapshot) {
            return Ok(None);
        }
        let mut task = spec.task.clone();
        let taken = spawn_blocking(move || Self::take(&mut task).map(|taken| (taken, task)));
        let (snapshot, task) = taken.await?.context("cannot make a snapshot")?;
        spec.task = task;
        Ok(Some(snapshot))
    }

    fn take(task: &mut TaskSpec) -> Result<Self> {
        let settings = Settings::from_environment()?;
        let original = original_workdir(task)?;
        let work_tree = git::work_tree_of(&original).map_err(|error| {
            anyhow!("{error:#}\n  help: use --snapshot in a git work tree; `git init` makes one")
        })?;
        let workdir = original.strip_prefix(&work_tree).context("git names another work tree")?;
        let store = settings.dir.unwrap_or_else(|| work_tree.join(DEFAULT_STORE));
        let store = store.canonicalize().unwrap_or(store);
        ensure!(
            !original.starts_with(&store) || work_tree.starts_with(&store) && work_tree != store,
            "{} is the job's own folder\n  help: set BERTH_SNAPSHOT_DIR to another",
            store.display()
        );
        // A store above the work tree, as when a job in a snapshot takes one, hides nothing of it.
        let left_out = match store.starts_with(&work_tree) {
            true => store.clone(),
            false => work_tree.join(DEFAULT_STORE),
        };
        let mut contents = Contents::of(&work_tree, workdir, &left_out)?;
        contents.fit_into(settings.max_bytes)?;

        let name = new_name();
        let partial = make_partial(&store, &name).map_err(|error| {
            anyhow!(
                "{error}\n  help: set BERTH_SNAPSHOT_DIR to a folder of yours that the hosts share"
            )
        })?;
        git::init_borrowing(partial.path(), &work_tree)?;
        contents.write_to(partial.path())?;
        manifest::write(partial.path())?;
        let path = store.join(name);
        fs_err::rename(partial.path(), &path)?;
        drop(partial.keep());
        contents.warn_of_linked_files();
        Redirection { work_tree: &work_tree, workdir, snapshot: &path, contents: &contents }
            .apply(task);
        Ok(Self { path, store, keep: settings.keep })
    }

    /// Says where the job's files will be, and clears old snapshots away.
    pub async fn on_submitted(self, client: &Client, job: JobId) {
        let path = self.path.display();
        say(format_args!(
            "berth: job {job} runs in a snapshot, and its new files go there: {path}"
        ));
        if let Err(error) = expiry::remove_expired(client.clone(), job, self.store, self.keep).await
        {
            say(format_args!("warning: cannot remove old snapshots: {error:#}"));
        }
    }

    /// For a job that was refused.
    pub fn discard(self) {
        if let Err(error) = manifest::remove_unchanged(&self.path) {
            say(format_args!("warning: cannot remove the job's snapshot: {error}"));
        }
    }
}

/// The folder on this host in which the task would run without a snapshot.
fn original_workdir(task: &TaskSpec) -> Result<PathBuf> {
    if task.image.is_none() {
        return Ok(fs_err::canonicalize(task.workdir.as_path())?);
    }
    ensure!(
        task.workdir.0.is_empty(),
        "a task in an image starts in the copy of the current directory\n  help: leave --workdir out"
    );
    Ok(fs_err::canonicalize(".")?)
}

fn new_name() -> String {
    let now = Timestamp::now().to_zoned_datetime(TimeZone::system());
    format!("{}-{:08x}", now.strftime("%Y%m%d-%H%M%S"), fastrand::u32(..))
}

/// An empty folder that is removed when dropped. It is private, since the store may be open to
/// people for whom the work tree is not.
fn make_partial(store: &Path, name: &str) -> io::Result<TempDir> {
    // A folder that the user has made and filled is not Berth's to hide from git.
    let is_berths = store.ends_with(DEFAULT_STORE) || !store.exists();
    fs_err::create_dir_all(store)?;
    if is_berths && !store.join(".gitignore").exists() {
        fs_err::write(store.join(".gitignore"), "*\n")?;
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix(name).rand_bytes(0).suffix(PARTIAL_SUFFIX);
    builder.permissions(Permissions::from_mode(0o700)).tempdir_in(store)
}
