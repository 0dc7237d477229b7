//! `--snapshot`: what is copied, what is linked and what is refused. The root suite runs jobs in them.

mod common;

use std::{
    fs,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Command,
};

use common::{Master, assert_exits, berth};

/// A master, and beside it the git work tree `project`, which `script` fills.
struct Project {
    master: Master,
    path: PathBuf,
}

fn shell(dir: &Path, script: &str) -> String {
    let mut sh = Command::new("sh");
    sh.args(["-ec", script]).current_dir(dir).env("GIT_CONFIG_GLOBAL", "/dev/null");
    for role in ["AUTHOR", "COMMITTER"] {
        sh.env(format!("GIT_{role}_NAME"), "ana").env(format!("GIT_{role}_EMAIL"), "ana@test");
    }
    assert_exits(&mut sh, 0, "")
}

impl Project {
    fn new(script: &str) -> Self {
        let master = Master::start_in(tempfile::tempdir().unwrap());
        shell(master.dir.path(), &format!("git init -q project; cd project; {script}"));
        Self { path: master.dir.path().canonicalize().unwrap().join("project"), master }
    }

    /// `berth submit --snapshot FLAGS -- true`, in that folder of the project.
    fn submit(&self, folder: &str, flags: &str) -> Command {
        let mut submit = berth(&self.master.dir, &format!("submit --snapshot {flags} -- true"));
        submit.current_dir(self.path.join(folder));
        submit.env("BERTH_MASTER", self.master.dir.path().join("master.sock"));
        submit
    }

    /// Submits a job, and returns its working directory.
    #[track_caller]
    fn workdir_of(&self, submit: &mut Command) -> PathBuf {
        let job = assert_exits(submit, 0, "runs in a snapshot");
        self.master.json(&format!("show --json {job}"))["workdir"].as_str().unwrap().into()
    }
}

/// Each entry's kind and path, without git's own files.
fn tree(dir: &Path) -> String {
    shell(dir, "find . -mindepth 1 -name .git -prune -o -printf '%y:%P\\n' | LC_ALL=C sort | xargs")
}

#[test]
fn files_are_copied_and_ignored_folders_are_linked() {
    let project = Project::new(
        "mkdir src data out src/__pycache__; printf 'data/\\n*.log\\nout/*\\n*.pyc\\n' >.gitignore
         touch src/train.py deleted out/.gitkeep data/big run.log src/__pycache__/train.pyc
         chmod 750 src/train.py; touch -d @1000 src/train.py; ln -s ../new src/in; ln -s ../state away
         git add .; git add -f out/.gitkeep; git commit -qm one; rm deleted; echo before >new",
    );
    let workdir = project.workdir_of(&mut project.submit("src", ""));
    fs::write(project.path.join("new"), "after").unwrap();
    let snapshot = workdir.parent().unwrap();
    assert!(workdir.ends_with("src") && snapshot.starts_with(&project.path));
    assert_eq!(
        tree(snapshot),
        "d:src f:.gitignore f:new f:run.log f:src/train.py l:away l:data l:out l:src/in\n"
    );
    let script = "cat src/in; ls data; ls away; stat -c '%a %Y' src/train.py; stat -c %a .";
    assert_eq!(shell(snapshot, script), "before\nbig\nmaster\n750 1000\n700\n");

    // Git in the job sees the submission, and git in the project neither sees nor harms the job.
    let commit = shell(&project.path, "git rev-parse HEAD");
    assert_eq!(shell(&project.path, "git status --porcelain"), " D deleted\n?? new\n");
    shell(&project.path, "git add .; git commit -qm two; git clean -qdxf");
    assert_eq!(shell(snapshot, "git rev-parse HEAD; cat new"), commit + "before\n");
    assert!(shell(snapshot, "git diff --name-status").contains("D\tdeleted"));
    let next = project.workdir_of(&mut project.submit("", ""));
    assert!(!tree(&next).contains("berth"));
}

#[test]
fn small_ignored_files_are_copied_within_the_limit_and_the_others_are_warned_of() {
    let project = Project::new(
        "echo '*.pt' >.gitignore; echo old >model.pt; chmod 640 model.pt
         truncate -s 2M middle.pt; truncate -s 9M large.pt",
    );
    let snapshot = project.workdir_of(&mut project.submit("", ""));
    assert_eq!(tree(&snapshot), "f:.gitignore f:middle.pt f:model.pt l:large.pt\n");
    assert_eq!(shell(&snapshot, "echo new >model.pt; stat -c %a model.pt"), "640\n");
    assert_eq!(shell(&project.path, "cat model.pt"), "old\n");
    let warning = "large.pt is linked, not copied, so writing to it changes the original";
    assert_exits(&mut project.submit("", ""), 0, warning);

    let mut limited = project.submit("", "");
    let snapshot = project.workdir_of(limited.env("BERTH_SNAPSHOT_LIMIT", "1M"));
    assert_eq!(tree(&snapshot), "f:.gitignore f:model.pt l:large.pt l:middle.pt\n");
    assert_exits(&mut limited, 0, "large.pt and 1 more are linked");
}

#[test]
fn a_signal_ends_run_while_it_makes_the_snapshot() {
    // SIGTERM stands for Ctrl-C, which a suite that runs in the background would ignore.
    let project = Project::new(
        "mkdir ../bin; printf '#!/bin/sh\\nkill $PPID' >../bin/git; chmod +x ../bin/git",
    );
    let mut run = berth(&project.master.dir, "run --snapshot -w project -- true");
    let ran = run.env("PATH", project.path.with_file_name("bin")).output().unwrap();
    assert_eq!(ran.status.signal(), Some(libc::SIGTERM), "{ran:?}");
    assert_eq!(project.master.json("ps --all --json"), serde_json::json!([]));
}

#[test]
fn submodules_odd_names_and_a_folder_that_became_a_link_are_copied_as_they_are() {
    let project = Project::new(
        "git init -q ../lib; (cd ../lib; echo lib >code; git add .; git commit -qm one)
         git -c protocol.file.allow=always submodule -q add ../lib
         echo odd >\"$(printf -- '-a b\\n\\377')\"; mkdir moved; echo kept >moved/file; git add .
         mv moved ../moved; ln -s ../moved",
    );
    let snapshot = project.workdir_of(&mut project.submit("", ""));
    shell(&project.path, "rm -r lib ./-a*");
    assert_eq!(shell(&snapshot, "cat lib/code ./-a* moved/file"), "lib\nodd\nkept\n");
}

#[test]
fn a_job_file_may_ask_for_it_and_a_variable_says_where_it_goes() {
    let project = Project::new("echo 'snapshot: true' >job.yaml");
    let store = project.path.with_file_name("shared").join("snapshots");
    let mut submit = berth(&project.master.dir, "submit -f project/job.yaml -w project -- true");
    let snapshot = project.workdir_of(submit.env("BERTH_SNAPSHOT_DIR", &store));
    assert_eq!((snapshot.parent(), &*tree(&snapshot)), (Some(&*store), "f:job.yaml\n"));
    assert_eq!(tree(&project.path), "f:job.yaml\n");
}

#[test]
fn a_refusal_says_why_and_leaves_neither_a_job_nor_a_copy() {
    let project = Project::new("mkdir sets; head -c 2M /dev/zero >sets/one; touch code");
    for (name, value, message) in [
        ("BERTH_SNAPSHOT_LIMIT", "1M", "take 2M, and the limit is 1M; `sets` alone takes 2M"),
        ("BERTH_SNAPSHOT_LIMIT", "big", "BERTH_SNAPSHOT_LIMIT is wrong"),
        ("BERTH_SNAPSHOT_KEEP", "1d", "at least 7d"),
        ("BERTH_SNAPSHOT_DIR", "here", "must be an absolute path"),
        ("BERTH_SNAPSHOT_DIR", "/dev/null/x", "help: set BERTH_SNAPSHOT_DIR"),
        ("BERTH_SNAPSHOT_DIR", project.path.to_str().unwrap(), "the job's own folder"),
        ("PATH", "/nowhere", "git is not installed"),
    ] {
        assert_exits(project.submit("", "").env(name, value), 1, message);
    }
    let mut outside = project.submit("..", "");
    outside.env("GIT_CEILING_DIRECTORIES", project.master.dir.path().parent().unwrap());
    assert_exits(&mut outside, 1, "help: use --snapshot in a git work tree");
    assert_exits(&mut project.submit("", "--image app -w /src"), 1, "leave --workdir out");
    assert_exits(&mut project.submit("", "--queue none"), 1, "none");
    assert_eq!(tree(&project.path.join(".berth-snapshots")), "f:.gitignore\n");
    assert_eq!(project.master.json("ps --all --json"), serde_json::json!([]));
}

#[test]
fn a_snapshot_of_a_snapshot_links_to_the_first_originals() {
    let project = Project::new(
        "echo data >.gitignore; mkdir data; echo kept >data/set; git add .; git commit -qm one",
    );
    let store = project.path.with_file_name("store");
    let first = project.workdir_of(project.submit("", "").env("BERTH_SNAPSHOT_DIR", &store));
    let mut from_a_job = project.submit(first.to_str().unwrap(), "");
    let second = project.workdir_of(from_a_job.env("BERTH_SNAPSHOT_DIR", &store));
    // Only the first snapshot has this commit.
    shell(&first, "git commit -q --allow-empty -m two");
    let third = project.workdir_of(&mut from_a_job);
    assert_eq!(shell(&third, "git log --format=%s"), "two\none\n");
    fs::remove_dir_all(first).unwrap();
    assert_eq!(shell(&second, "cat data/set .gitignore"), "kept\ndata\n");
    assert_eq!(shell(&second, "git log --format=%s 2>&1"), "one\n");
}
