//! Where registry logins are read from, and what happens when they or their tokens expire.

use std::{
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::{
    image_pulls::{MID_LAYER_BYTES, make_printing_image, push_large_image},
    support::{ANA, CommandExt, Network, PROXY, Proxy, REGISTRY, ROOT, Reply, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ATokenThatExpiresDuringAPullIsReplaced,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ATokenIsNotSentPastItsExpiry,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ALoginThatExpiresWhileTheJobWaitsIsNamed,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ADamagedConfigBlocksNoPublicImage,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_PodmansLoginForTheLongestNamespaceIsUsed,
];

pub const DOCKER_CONFIG: &str = ".docker/config.json";

/// Writes a file of logins as Docker does. Each is a registry, and `NAME:PASSWORD`.
pub fn write_logins(s: &Sandbox, file: &str, logins: &[(&str, &str)]) {
    let entry = |login: &str| json!({"auth": BASE64_STANDARD.encode(login)});
    let auths: Value = logins.iter().map(|&(key, login)| (key, entry(login))).collect();
    fs::create_dir_all(s.path(file).parent().unwrap()).unwrap();
    s.write(file, &json!({"auths": auths}).to_string());
}

/// `berth WORDS` as ana. Her home is the sandbox, so she has the logins of `write_logins`.
pub fn ana_with_logins(s: &Sandbox, words: &str) -> std::process::Command {
    let mut command = s.berth_as(ANA, words);
    command.env("HOME", s.path(""));
    command
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ATokenThatExpiresDuringAPullIsReplaced(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    let image = push_large_image(s);
    let refusals: [fn() -> Reply; 3] = [
        || Reply::answer("401 Unauthorized", ""),
        || Reply::answer("400 Bad Request", ""),
        // Nothing listens there.
        || Reply::challenge("127.0.0.1:5002"),
    ];
    for refusal in refusals {
        // The valid token's number, which rises whenever a download is broken off.
        let valid = Arc::new(Mutex::new(0));
        let proxy = Proxy::start(move |head| {
            let token = format!("token-{}", valid.lock().unwrap());
            let valid = valid.clone();
            let expire = move || {
                *valid.lock().unwrap() += 1;
                false
            };
            match head {
                _ if head.starts_with("GET /token") => {
                    Reply::answer("200 OK", &json!({"access_token": token}).to_string())
                }
                _ if head.contains(&token) => {
                    Reply::InterruptAfter(MID_LAYER_BYTES, Box::new(expire))
                }
                _ if head.contains("Bearer") => refusal(),
                _ => Reply::challenge(PROXY),
            }
        });
        s.berth_as(ANA, &format!("run {image}")).succeeds();
        assert_eq!(proxy.count("GET /token"), 3);
        assert!(s.executors().iter().all(|executor| executor.exits()));
        s.berth("images prune").succeeds();
    }
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ATokenIsNotSentPastItsExpiry(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    make_printing_image(s, "a", "");
    s.push("a", "a", "");
    let tokens = AtomicUsize::new(0);
    let blob_requests = Mutex::new(Vec::new());
    let proxy = Proxy::start(move |head| {
        if head.starts_with("GET /token") {
            let token = format!("token-{}", tokens.fetch_add(1, Relaxed));
            return Reply::answer("200 OK", &json!({"token": token, "expires_in": 1}).to_string());
        } else if !head.contains("Bearer") {
            return Reply::challenge(PROXY);
        } else if !head.contains("/blobs/") {
            return Reply::forward();
        }
        let mut seen = blob_requests.lock().unwrap();
        let is_repeat = seen.contains(&head.to_owned());
        seen.push(head.to_owned());
        match seen.len() {
            // The first layer is put off until its token has run out.
            2 => Reply::with_header("503 Service Unavailable", "Retry-After: 1"),
            _ if is_repeat => Reply::answer("410 Gone", "that token has expired"),
            _ => Reply::forward(),
        }
    });
    s.berth_as(ANA, &format!("run --image {PROXY}/a")).succeeds();
    // The configuration, two layers, and one of them again.
    assert_eq!(proxy.count("/blobs/"), 4);
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ALoginThatExpiresWhileTheJobWaitsIsNamed(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    make_printing_image(s, "a", "");
    s.push("a", "private", "");
    s.push("a", "public", "");
    let is_expired = Arc::new(AtomicBool::new(false));
    let refuses = is_expired.clone();
    let _proxy = Proxy::start(move |head| {
        let password = head.lines().find_map(|line| line.strip_prefix("authorization: Basic "));
        match password {
            _ if head.contains("Bearer ticket") => Reply::forward(),
            _ if !head.starts_with("GET /token") => Reply::challenge(PROXY),
            Some(sent) if refuses.load(Relaxed) => Reply::answer(
                "401 Unauthorized",
                &json!({"details": format!("not {sent}")}).to_string(),
            ),
            None if !head.contains("public") => Reply::answer("401 Unauthorized", ""),
            _ => Reply::answer("200 OK", r#"{"token": "ticket"}"#),
        }
    });
    let private = format!("--pull --image {PROXY}/private");
    write_logins(s, DOCKER_CONFIG, &[(PROXY, "team:short-lived")]);
    ana_with_logins(s, &format!("run {private}")).succeeds();

    s.berth("agents drain node1").succeeds();
    ana_with_logins(s, &format!("submit {private}")).succeeds();
    is_expired.store(true, Relaxed);
    s.berth("agents resume node1").succeeds();
    s.wait("2.0 --state TASK_FAILED");
    let message = s.show(2)["tasks"][0]["message"].as_str().unwrap().to_owned();
    for part in ["expired while the job waited", "it says: not ***\n", "submit it anew"] {
        assert!(message.contains(part), "{message}");
    }

    let claims = BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp": 1000000000}"#);
    write_logins(s, DOCKER_CONFIG, &[(PROXY, &format!("team:header.{claims}.signature"))]);
    ana_with_logins(s, &format!("run {private}"))
        .fails(125, "which expired at 2001-09-09T01:46:40Z");
    assert_eq!(ana_with_logins(s, &format!("run --image {PROXY}/public")).succeeds(), "a");
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ADamagedConfigBlocksNoPublicImage(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    make_printing_image(s, "a", "");
    s.push("a", "a", "");
    let run = || ana_with_logins(s, &format!("run --image {REGISTRY}/a")).run();
    fs::create_dir_all(s.path(DOCKER_CONFIG)).unwrap();
    assert_eq!(run().exits(0, "no login in it is used").stdout(), "a");
    fs::remove_dir(s.path(DOCKER_CONFIG)).unwrap();
    let not_base64 = json!({"auths": {REGISTRY: {"auth": "?"}}}).to_string();
    for (content, warning) in [
        (&br#"{"auths": {"#[..], "config.json is damaged"),
        (br#"{"auths": [1]}"#, "config.json is damaged"),
        (b"7", "config.json is damaged"),
        (not_base64.as_bytes(), "config.json is damaged"),
        (b"\xff\xfe{\0", "no login in it is used"),
    ] {
        fs::write(s.path(DOCKER_CONFIG), content).unwrap();
        assert_eq!(run().exits(0, warning).stdout(), "a");
    }
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_PodmansLoginForTheLongestNamespaceIsUsed(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(Some(("team", "right")));
    let _up = s.up("");
    make_printing_image(s, "a", "");
    let names = ["lab/vision/a", "lab/visionary", "lab/exact"];
    for name in names {
        s.push("a", name, "--dest-creds team:right");
    }
    write_logins(s, DOCKER_CONFIG, &[(REGISTRY, "team:wrong")]);
    let file = ".config/containers/auth.json";
    write_logins(s, file, &[(&format!("{REGISTRY}/lab"), "team:wrong")]);
    for name in ["lab/vision", "lab/exact"] {
        let login = format!("--tls-verify=false --authfile {file} -u team -p right");
        s.shell(ROOT, &format!("skopeo login {login} {REGISTRY}/{name} && chmod 644 {file}"))
            .succeeds();
    }
    let run = |name: &str| ana_with_logins(s, &format!("run --image {REGISTRY}/{name}"));
    assert_eq!(run("lab/vision/a").succeeds(), "a");
    assert_eq!(run("lab/exact").succeeds(), "a");
    run("lab/visionary").fails(125, "refuses your credentials");
}
