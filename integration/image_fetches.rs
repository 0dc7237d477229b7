//! A job that wants GPUs gets its image first.

use serde_json::Value;

use crate::{
    image_pulls::{push_large_image, stalling_proxy},
    support::{ANA, BEN, CommandExt, Network, PROXY, Proxy, Reply, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_NoGpuIsHeldDuringAPull,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheNextJobsImageIsFetchedAheadAndKept,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AFetchOutlastsARestartOfEitherDaemonAndEndsWithItsJob,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AFailedFetchFailsItsTaskWithNoSecondPull,
];

const EVERY_STATE: &str = "TASK_PENDING TASK_STAGING TASK_STARTING TASK_RUNNING TASK_FINISHED";

fn is_pulling(job: &Value) -> bool {
    job["waiting"]["reason"] == "IMAGE"
        && job["message"].as_str().unwrap().contains("pulling its image")
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_NoGpuIsHeldDuringAPull(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    let image = push_large_image(s);
    let (proxy, barrier) = stalling_proxy();
    let mut first = s.shell(ANA, &format!("berth run --gpus 4 --pull {image} 2>&1")).start();
    barrier.wait();
    while !first.line().contains("pulling its image: ") {}
    assert_eq!(states(&s.until("show 1", is_pulling)["tasks"][0]), "TASK_PENDING");
    assert!(s.claims().is_empty());

    s.job(BEN, "submit --gpus 1", "true").succeeds();
    s.job(BEN, "run --gpus 4 --time 5s --grace 0s", "true").succeeds();
    assert!(s.show(2)["message"].as_str().unwrap().contains("behind job 1"));
    barrier.wait();
    first.finish().exits(0, "");
    s.wait("2");
    assert_eq!(states(&s.show(1)["tasks"][0]), EVERY_STATE);
    assert_eq!((proxy.count("/manifests/"), proxy.count("GET /v2/large/blobs/")), (1, 3));
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheNextJobsImageIsFetchedAheadAndKept(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    let image = push_large_image(s);
    let proxy = Proxy::start(|_| Reply::forward());
    s.make_gate("gate");
    s.submit("--gpus 4", "read x <gate");
    s.berth_as(ANA, &format!("submit --gpus 1 {image}")).succeeds();
    s.until("images", |images| images[0]["user"].is_string());
    s.berth("images prune").succeeds();
    drop(proxy);
    s.open_gate("gate");
    s.wait("2");
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AFetchOutlastsARestartOfEitherDaemonAndEndsWithItsJob(
    s: &Sandbox,
) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let mut master = s.master("");
    let mut agent = s.agent("");
    let image = push_large_image(s);
    let (_proxy, barrier) = stalling_proxy();
    let submit_and_find_puller = || {
        s.berth(&format!("submit --gpus 1 {image}")).succeeds();
        barrier.wait();
        s.processes("berth puller").remove(0)
    };
    let puller = submit_and_find_puller();
    s.berth("kill 1").succeeds();
    assert!(puller.exits());
    barrier.wait();

    let puller = submit_and_find_puller();
    agent.kill();
    assert!(puller.exits());
    barrier.wait();
    let _agent = s.agent("");
    barrier.wait();
    master.kill();
    let _master = s.master("");
    s.until("show 2", is_pulling);
    // A download that began again would stall again, and the job would never end.
    barrier.wait();
    s.wait("2");
    assert_eq!(states(&s.show(2)["tasks"][0]), EVERY_STATE);
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AFailedFetchFailsItsTaskWithNoSecondPull(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    push_large_image(s);
    let proxy = Proxy::start(|head| match head.contains("/blobs/") {
        true => Reply::answer("404 Not Found", ""),
        false => Reply::forward(),
    });
    for job in 1..=2 {
        s.berth(&format!("run --gpus 1 --image {PROXY}/large")).fails(125, "cannot pull");
        assert_eq!(
            states(&s.show(job)["tasks"][0]),
            "TASK_PENDING TASK_STAGING TASK_STARTING TASK_FAILED"
        );
        assert_eq!(proxy.count("/blobs/") as u64, job);
    }
}
