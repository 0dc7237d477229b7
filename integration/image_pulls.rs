//! Pulling images from a registry.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Barrier, Mutex},
};

use serde_json::{Value, json};
use tar::EntryType;

use crate::{
    images::IMAGE_CACHE,
    support::{ANA, BEN, CommandExt, Layer, Network, PROXY, Proxy, REGISTRY, ROOT, Reply, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheTreeIsTheOneThatUmociUnpacks,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_EachFormatRunsAndATagIsKeptUntilPulledAgain,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_APrivateImageServesOnlyThoseWhoMayReadIt,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ATokenIsFetchedAndABrokenDownloadResumed,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ManyTasksCauseOnePullAndSayWhatTheyWaitFor,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_KillingAnyProcessDuringAPullLeavesAUsableCache,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ASlowRegistryBlocksNoOtherAndTimesOut,
];

/// An offset within the large layer of `push_large_image`. Every other response is shorter.
pub const MID_LAYER_BYTES: u64 = 4 << 20;

/// Adds to `tree` all that a program could see of each file beneath `path`, except the times of
/// directories. `inodes` has the first name of each file, to recognize hard links.
fn describe_tree(
    root: &Path,
    path: &Path,
    tree: &mut BTreeMap<PathBuf, String>,
    inodes: &mut BTreeMap<(u64, u64), PathBuf>,
) {
    let mut names: Vec<_> = fs::read_dir(root.join(path))
        .unwrap()
        .map(|entry| path.join(entry.unwrap().file_name()))
        .collect();
    names.sort();
    let added_by_berth = ["proc", "dev", "sys", "tmp", "root", "etc"].map(Path::new);
    for name in names.into_iter().filter(|name| !added_by_berth.contains(&name.as_path())) {
        let file = root.join(&name);
        let mut value = [0; 64];
        let stat = file.symlink_metadata().unwrap();
        let attributes = ["user.note", "security.capability"].map(|key| {
            rustix::fs::lgetxattr(&file, key, &mut value)
                .map(|length| value[..length].to_vec())
                .ok()
        });
        let mut facts = format!("{:o} {}:{} {attributes:?}", stat.mode(), stat.uid(), stat.gid());
        if stat.is_dir() {
            describe_tree(root, &name, tree, inodes);
        } else {
            let first_name = inodes.entry((stat.dev(), stat.ino())).or_insert(name.clone());
            let content = stat.is_file().then(|| {
                aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &fs::read(&file).unwrap())
            });
            facts += &format!(
                " {} {first_name:?} {:?} {content:?}",
                stat.mtime(),
                file.read_link().ok()
            );
        }
        tree.insert(name, facts);
    }
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheTreeIsTheOneThatUmociUnpacks(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let text = |layer: Layer, path: &str| layer.file(path, 0o644, path);
    let net_raw = [1, 0, 0, 2, 0, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let lower = ["gone", "gone-dir", "gone-dir/deep", "opaque", "opaque/kept", "was-dir", "again"]
        .into_iter()
        .fold(Layer::new(), Layer::dir);
    let lower = [
        "gone/a",
        "gone/b",
        "gone-dir/deep/a",
        "opaque/old",
        "opaque/kept/old",
        "was-dir/a",
        "was-file",
        "again/old",
        "linked",
    ]
    .into_iter()
    .fold(lower, text);
    let lower = lower
        .attributes(&[("user.note", b"kept"), ("security.capability", &net_raw)])
        .entry(EntryType::Regular, "owned", b"owned", |header| {
            header.set_uid(7);
            header.set_gid(8);
            header.set_mode(0o6750);
        })
        .hard_link("owned-too", "owned")
        .attributes(&[("user.note", b"replaced")])
        .dir("changed")
        .entry(EntryType::Fifo, "fifo", b"", |_| {});
    let upper = Layer::new().dir("opaque").dir("opaque/kept").dir("was-file").entry(
        EntryType::Directory,
        "changed",
        b"",
        |header| header.set_mode(0o1770),
    );
    let paths = [
        "gone/.wh.a",
        ".wh.gone-dir",
        "opaque/before",
        "opaque/.wh..wh..opq",
        "opaque/after",
        "was-dir",
        "was-file/a",
        ".wh.again",
        "lib/through-link",
    ];
    let upper = paths.into_iter().fold(upper, text).hard_link("linked-from-above", "linked");
    let many = (0..120).map(|n| {
        text(Layer::new().dir("again"), &format!("again/{}", n % 100)).file(
            "last",
            0o600,
            n.to_string(),
        )
    });
    s.make_image("a", "", [Layer::base(), lower, upper].into_iter().chain(many));
    let _registry = s.registry(None);
    let _up = s.up("");
    s.push("a", "deep", "");
    s.shell(ROOT, "umoci unpack --image images:a bundle").succeeds();

    let mut task = s.job(ROOT, &format!("run --image {REGISTRY}/deep"), "echo; read stop").start();
    task.line();
    let inside = format!("/proc/{}/root", s.processes("sh -c echo; read stop")[0].pid);
    let [ours, theirs] = [inside.into(), s.path("bundle/rootfs")].map(|root: PathBuf| {
        let mut tree = BTreeMap::new();
        describe_tree(&root, Path::new(""), &mut tree, &mut BTreeMap::new());
        tree
    });
    assert!(theirs.len() > 120 && theirs[Path::new("owned")].contains(&format!("{net_raw:?}")));
    for name in ours.keys().chain(theirs.keys()) {
        assert_eq!(ours.get(name), theirs.get(name), "{name:?}");
    }
    task.finish();
}

/// Adds an index of all the layout's images under `tag`. Each image's own tag, in the form
/// ARCHITECTURE[-VARIANT], gives its platform.
pub fn make_index(s: &Sandbox, tag: &str) {
    const TAG: &str = "org.opencontainers.image.ref.name";
    const INDEX: &str = "application/vnd.oci.image.index.v1+json";
    let mut layout: Value = serde_json::from_str(&s.read("images/index.json")).unwrap();
    let mut manifests = layout["manifests"].as_array().unwrap().clone();
    for manifest in &mut manifests {
        let tag = manifest["annotations"][TAG].as_str().unwrap();
        manifest["platform"] = match tag.split_once('-') {
            Some((name, variant)) => {
                json!({"os": "linux", "architecture": name, "variant": variant})
            }
            None => json!({"os": "linux", "architecture": tag}),
        };
    }
    let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}).to_string();
    let hash = hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, index.as_bytes()));
    s.write(&format!("images/blobs/sha256/{hash}"), &index);
    let entry = json!({"mediaType": INDEX, "digest": format!("sha256:{hash}"), "size": index.len(), "annotations": {TAG: tag}});
    layout["manifests"].as_array_mut().unwrap().push(entry);
    s.write("images/index.json", &layout.to_string());
}

/// Makes an image whose command prints its tag. `config` is more flags for `umoci config`.
pub fn make_printing_image(s: &Sandbox, tag: &str, config: &str) {
    s.make_image(
        tag,
        &format!("--config.cmd cat --config.cmd /says {config}"),
        [Layer::base(), Layer::new().file("says", 0o644, tag)],
    );
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_EachFormatRunsAndATagIsKeptUntilPulledAgain(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let registry = s.registry(None);
    let _up = s.up("");
    let run = |words: &str| s.berth_as(ANA, &format!("run --image {REGISTRY}/{words}"));
    make_printing_image(s, "s390x", "--architecture s390x");
    make_index(s, "foreign");
    s.push("foreign", "foreign", "--all");
    run("foreign").fails(125, "it is built for linux/s390x, and this host is linux/amd64");
    s.shell(ROOT, "umoci rm --image images:foreign").succeeds();
    make_printing_image(s, "amd64", "");
    make_index(s, "both");
    for (name, flags) in [("index", "--all"), ("list", "--all --format v2s2")] {
        s.push("both", name, flags);
        assert_eq!(run(name).succeeds(), "amd64");
    }
    make_printing_image(s, "zstd", "");
    s.push("zstd", "squeezed", "--dest-compress-format zstd --digestfile digest");
    s.shell(ROOT, "grep -rq tar+zstd registry").succeeds();
    assert_eq!(run(&format!("squeezed@{}", s.read("digest"))).succeeds(), "zstd");
    run("index:unknown").fails(125, "the registry does not have it");

    s.push("zstd", "index", "");
    assert_eq!(run("index").succeeds(), "amd64");
    assert_eq!(run("index --pull").succeeds(), "zstd");
    drop(registry);
    assert_eq!(run("index").succeeds(), "zstd");
    run("index --pull").fails(125, "Connection refused");
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_APrivateImageServesOnlyThoseWhoMayReadIt(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let password = "open-sesame";
    let _registry = s.registry(Some(("team", password)));
    let mut up = s.up("");
    make_printing_image(s, "private", "");
    s.push("private", "private", &format!("--dest-creds team:{password}"));
    let log_in = |password: &str| {
        let auth =
            s.shell(ROOT, &format!("mkdir -p .docker; printf team:{password} | base64")).succeeds();
        s.write(
            ".docker/config.json",
            &format!("\u{feff}{}\r\n", json!({"auths": {REGISTRY: {"auth": auth.trim()}}})),
        );
    };
    let run = |user, home: &str| {
        s.berth_as(user, &format!("run --image {REGISTRY}/private")).env("HOME", s.path(home)).run()
    };
    log_in(password);
    assert_eq!(run(ANA, "").exits(0, "").stdout(), "private");
    run(BEN, "nowhere").exits(125, "wants a login");
    log_in("wrong");
    run(BEN, "").exits(125, "refuses your credentials");
    assert_eq!(s.show(3)["tasks"][0]["reason"], "LAUNCH_FAILED");
    assert_eq!(s.berth_as(BEN, "images --json").json(), json!([]));
    log_in(password);
    assert_eq!(run(BEN, "").exits(0, "").stdout(), "private");
    assert_eq!(s.count_layers_and_scratch(IMAGE_CACHE).0, 2);
    s.shell(ROOT, "chmod 600 .docker/config.json").succeeds();
    run(BEN, "").exits(0, "config.json`: Permission denied");

    let shown = s
        .shell(
            ROOT,
            "berth show 1; berth show --json 1; berth events --json; berth ps --all --json",
        )
        .succeeds();
    s.shell(ROOT, &format!("grep -rl -D skip {password} state >&2")).fails(1, "");
    assert!(s.executors().iter().all(|executor| executor.exits()));
    up.kill();
    assert!(!shown.contains(password) && !up.log.contains(password));
    drop(s.up(""));
}

/// Pushes an image with a layer of 8 MiB. Returns the `--image` flag that pulls it through the
/// proxy.
pub fn push_large_image(s: &Sandbox) -> String {
    s.make_image("a", "--config.cmd true", [Layer::base(), Layer::new().noise("large", 8 << 20)]);
    s.push("a", "large", "");
    format!("--image {PROXY}/large")
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ATokenIsFetchedAndABrokenDownloadResumed(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    let image = push_large_image(s);
    let fault = Mutex::new(Some("503 Service Unavailable"));
    let proxy = Proxy::start(move |head| {
        if head.starts_with("GET /token?service=test&scope=repository%3Alarge%3Apull ") {
            Reply::answer("200 OK", r#"{"token": "ticket"}"#)
        } else if !head.contains("Bearer ticket") {
            Reply::challenge(PROXY)
        } else if let Some(status) = fault.lock().unwrap().take_if(|_| head.contains("/blobs/")) {
            Reply::answer(status, "")
        } else {
            Reply::InterruptAfter(MID_LAYER_BYTES, Box::new(|| false))
        }
    });
    s.berth_as(ANA, &format!("run {image}")).succeeds();
    assert_eq!(proxy.count("range: bytes="), 2);
}

/// A proxy that pauses each download of the large layer halfway. The test waits at the barrier once
/// to learn that a download has paused, and once more to let it go on.
pub fn stalling_proxy() -> (Proxy, Arc<Barrier>) {
    let barrier = Arc::new(Barrier::new(2));
    let theirs = barrier.clone();
    let proxy = Proxy::start(move |_| {
        let barrier = theirs.clone();
        Reply::InterruptAfter(
            MID_LAYER_BYTES,
            Box::new(move || {
                barrier.wait();
                barrier.wait();
                true
            }),
        )
    });
    (proxy, barrier)
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ManyTasksCauseOnePullAndSayWhatTheyWaitFor(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    let image = push_large_image(s);
    let (proxy, barrier) = stalling_proxy();
    let mut first = s.shell(ANA, &format!("berth run {image} 2>&1")).start();
    barrier.wait();
    while !first.line().contains("pulling its image: ") {}
    s.berth_as(BEN, &format!("submit --tasks 4 {image}")).succeeds();
    let waits =
        |task: &Value| task["message"] == "waiting for another task's pull of the same layers";
    s.until("show 2", |job| job["tasks"].as_array().unwrap().iter().all(waits));
    s.berth("kill 2.3").succeeds();
    s.wait("2.3 --state TASK_KILLED");
    barrier.wait();
    first.finish().exits(0, "");
    for index in 0..3 {
        s.wait(&format!("2.{index}"));
    }
    // Each job reads the configuration, and one task the two layers.
    assert_eq!(proxy.count("GET /v2/large/blobs/"), 2 + 2);
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_KillingAnyProcessDuringAPullLeavesAUsableCache(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _master = s.master("");
    let image = push_large_image(s);
    let (_proxy, barrier) = stalling_proxy();
    let mut agent = s.agent("");
    let check = format!("{image} -- ls -s /large");
    for (job, victim) in (1..).zip(["executor", "puller", "agent"]) {
        s.berth(&format!("submit {check}")).succeeds();
        barrier.wait();
        let puller = s.processes("berth puller").remove(0);
        agent.kill();
        match victim {
            "executor" => {
                for executor in s.executors() {
                    executor.kill();
                }
            }
            "puller" => puller.kill(),
            _ => {}
        }
        assert!(victim == "agent" || puller.exits());
        barrier.wait();
        agent = s.agent("");
        let ended = s.berth(&format!("wait {job}")).run();
        assert_eq!(ended.code, i32::from(victim != "agent"), "{victim}: {}", ended.stderr);
    }
    assert_eq!(s.berth(&format!("run {check}")).succeeds().trim(), "8192 /large");
    assert!(s.executors().iter().all(|executor| executor.exits()));
    assert_eq!(s.count_layers_and_scratch(IMAGE_CACHE), (2, 0));
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ASlowRegistryBlocksNoOtherAndTimesOut(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    let image = push_large_image(s);
    let (_proxy, barrier) = stalling_proxy();
    s.berth(&format!("submit {image}")).succeeds();
    barrier.wait();
    s.berth(&format!("run --image {REGISTRY}/large")).succeeds();
    barrier.wait();
    s.wait("1");

    let _silent = std::net::TcpListener::bind("127.0.0.1:5002").unwrap();
    let flags = s.host_flags("--simulate-gpus 1");
    s.berth(&format!("run --local {flags} --pull-timeout 1s --image 127.0.0.1:5002/a"))
        .fails(125, "takes more than 1s");
}
