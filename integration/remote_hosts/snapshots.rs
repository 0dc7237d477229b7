//! Jobs that run in a snapshot, and the end of their snapshots. `tests/snapshots.rs` has the copying.

use std::{path::PathBuf, process::Command};

use super::fleet::{LISTEN, join_agent};
use crate::support::{ANA, CommandExt, Layer, Network, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_NETNS_AJobRunsInItsSnapshotWhileTheOriginalIsEdited,
    ROOT_CGROUPS_IMAGES_ATaskInAnImageStartsInItsSnapshot,
    ROOT_CGROUPS_FAKETIME_AnExpiredSnapshotLosesOnlyWhatBerthCopied,
    ROOT_CGROUPS_FAKETIME_ASlowSnapshotRemovalDoesNotHoldUpASubmission,
];

fn make_project(s: &Sandbox) {
    let script = "git init -q project; cd project; mkdir src data lib; echo data/ >.gitignore
                  echo submitted >src/code; echo set >data/set; echo lib >lib/code; touch notes";
    s.shell(ANA, script).succeeds();
}

/// `berth WORDS --snapshot -- sh -c SCRIPT` as ana, in that folder of her project.
fn in_project(s: &Sandbox, folder: &str, words: &str, script: &str) -> Command {
    let mut command = s.job(ANA, &format!("{words} --snapshot"), script);
    command.current_dir(s.path("project").join(folder));
    command
}

fn workdir(s: &Sandbox, job: u64) -> PathBuf {
    s.show(job)["workdir"].as_str().unwrap().into()
}

fn ROOT_CGROUPS_NETNS_AJobRunsInItsSnapshotWhileTheOriginalIsEdited(s: &Sandbox) {
    let network = Network::new(s, 2);
    let _master = s.master(LISTEN);
    make_project(s);
    let script = "cat code ../data/set $PYTHONPATH/code; echo new >result; echo saved >../data/last
                  echo $BERTH_SNAPSHOT_SOURCE; tr '\\0' '\\n' </proc/$$/environ | grep ^PWD=";
    let mut submit = in_project(s, "src", "submit --output %j.log", script);
    submit.env("PYTHONPATH", s.path("project/lib")).env("PWD", s.path("project/src")).succeeds();
    s.shell(ANA, "echo edited | tee project/src/code project/lib/code").succeeds();
    let _agent = join_agent(s, &network, 2, "a");
    s.wait("1");
    let original = s.path("project/src");
    let copy = workdir(s, 1);
    let expected = format!("submitted\nset\nlib\n{}\nPWD={}\n", original.display(), copy.display());
    assert_eq!(s.read("project/src/1.log"), expected);
    assert_eq!(s.read("project/data/last"), "saved\n");
    assert!(copy.join("result").exists() && !original.join("result").exists());

    let mut run = in_project(s, "", "run", "cat $0");
    run.arg(original.join("code")).fails(0, "is the original, and not the snapshot's copy");
}

fn ROOT_CGROUPS_IMAGES_ATaskInAnImageStartsInItsSnapshot(s: &Sandbox) {
    s.make_image("app", "", [Layer::base()]);
    let _up = s.up("");
    make_project(s);
    let data = s.path("project/data");
    let words =
        format!("run --image oci:{}:app -v {1}:{1}", s.path("images").display(), data.display());
    let printed =
        in_project(s, "src", &words, "cat code ../data/set; echo changed >code").succeeds();
    assert_eq!((&*printed, &*s.read("project/src/code")), ("submitted\nset\n", "submitted\n"));
}

fn ROOT_CGROUPS_FAKETIME_AnExpiredSnapshotLosesOnlyWhatBerthCopied(s: &Sandbox) {
    let _up = s.up("");
    make_project(s);
    s.shell(ANA, "cd project; git add .; git -c user.name=a -c user.email=a@b commit -qm 1")
        .succeeds();
    // The second changes a file but not its size or time, and puts a link in a folder's place.
    let changes = "echo new >src/result; echo SUBMITTED >src/code; rm -r lib
                   touch -r $BERTH_SNAPSHOT_SOURCE/src/code src/code; ln -s $BERTH_SNAPSHOT_SOURCE/lib";
    for script in ["git status", changes, "true"] {
        in_project(s, "", "run", script).succeeds();
    }
    in_project(s, "", "submit --gpus 99", "true").succeeds();
    let [untouched, changed, reused, waiting] = [1, 2, 3, 4].map(|job| workdir(s, job));
    s.berth_as(ANA, "submit --gpus 99 -- true").current_dir(reused.join("src")).succeeds();
    let unknown = untouched.with_file_name("of-another-cluster");
    let partial = untouched.with_file_name("cut-short.berth-partial");
    for copy in [&unknown, &partial] {
        s.command(ANA, "cp").arg("-a").args([&untouched, copy]).succeeds();
    }
    let submit_at = |offset: &str| {
        let mut submit = s.with_own_clock(in_project(s, "", "submit --gpus 99", "true"));
        s.set_clock(offset);
        submit.run().exits(0, "").stderr
    };
    submit_at("+13d");
    assert!(untouched.join("src/code").exists() && !partial.exists());
    assert!(
        submit_at("+15d").contains(&format!("what its job wrote stays in {}", changed.display()))
    );
    assert!(!untouched.exists());
    let left = s.shell(ROOT, "find . | sort | xargs").current_dir(changed).succeeds();
    assert_eq!(left, ". ./lib ./src ./src/code ./src/result\n");
    for kept in [reused, waiting, unknown, s.path("project")] {
        assert!(["lib/code", "data/set", "notes"].iter().all(|name| kept.join(name).exists()));
    }
}

fn ROOT_CGROUPS_FAKETIME_ASlowSnapshotRemovalDoesNotHoldUpASubmission(s: &Sandbox) {
    let _up = s.up("");
    make_project(s);
    in_project(s, "", "run", "true").succeeds();
    // Reading this manifest never ends.
    let script = "rm .git/berth-manifest; mkfifo .git/berth-manifest";
    s.shell(ANA, script).current_dir(workdir(s, 1)).succeeds();
    let mut submit = s.with_own_clock(in_project(s, "", "submit --gpus 99", "true"));
    s.set_clock("+15d");
    assert_eq!(submit.succeeds(), "2\n");
}
