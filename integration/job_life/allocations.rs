//! `--allocate`, `--exclusive` and `--feature`.

use serde_json::json;

use super::{ends, submit};
use crate::support::{ANA, CommandExt, Daemon, Sandbox};

crate::tests![
    ROOT_CGROUPS_AnAllocationRunsItsCommandOnceAndEndsWithIt,
    ROOT_CGROUPS_AJobGetsTheHostsThatItAsksFor,
];

fn agent(s: &Sandbox, name: &str, flags: &str) -> Daemon {
    s.agent(&format!("--name {name} --state-dir {name} {flags}"))
}

fn ROOT_CGROUPS_AnAllocationRunsItsCommandOnceAndEndsWithIt(s: &Sandbox) {
    let _master = s.master("");
    let _agents = ["a", "b"].map(|name| agent(s, name, "--simulate-gpus 1"));
    let script = "echo command; berth exec $BERTH_JOB.1 -- printenv BERTH_TASK";
    let ran = s.job(ANA, "run --nodes 2 --allocate --gpus 1", script).succeeds();
    assert_eq!(ran, "command\n1.1\n");
    assert_eq!(s.show(1)["task_counts"]["finished"], 2);

    s.job(ANA, "run --nodes 2 --allocate", "exit 7").fails(7, "");
    s.job(ANA, "run --nodes 2 --allocate --time 200ms --resume 1", "exec sleep 600").fails(143, "");
    assert_eq!(ends(&s.show(3)["tasks"][0]), "TIME_LIMIT TIME_LIMIT");
    s.job(ANA, "run --tasks 2 --allocate", "true").fails(2, "needs --nodes");
}

fn ROOT_CGROUPS_AJobGetsTheHostsThatItAsksFor(s: &Sandbox) {
    let _master = s.master("");
    let _plain = agent(s, "plain", "--simulate-gpus 1 --resources cpus:2");
    let _fast = agent(s, "fast", "--simulate-gpus 2 --resources cpus:4 --feature NVLink,ssd");
    assert_eq!(
        s.job(ANA, "run --feature nvlink --feature SSD", "echo $BERTH_AGENT").succeeds(),
        "fast\n"
    );
    s.job(ANA, "submit --feature tape", "true").fails(0, "it needs the feature tape");

    s.make_gate("gate");
    let beside = submit(s, "--on fast --cpus 0.1", "read x <gate");
    let whole = submit(s, "--exclusive --feature ssd", "echo $CUDA_VISIBLE_DEVICES $BERTH_CPUS");
    let job = s.show(whole);
    assert_eq!(job["message"], "waiting for a whole host: fast runs other tasks");
    assert_eq!(job["resources"], json!({"cpus": 4, "gpus": 2}));
    assert!(s.berth(&format!("show --spec {whole}")).succeeds().contains("exclusive: true"));
    s.open_gate("gate");
    s.wait(&format!("{beside} {whole}"));
    assert_eq!(s.berth(&format!("logs {whole}")).succeeds(), "0,1 4\n");
}
