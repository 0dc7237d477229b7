//! Registries that are overloaded, that limit requests, or that send error messages of their own.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use serde_json::json;

use crate::{
    image_pulls::{MID_LAYER_BYTES, make_index, make_printing_image, push_large_image},
    support::{ANA, BEN, CommandExt, Network, PROXY, Proxy, Reply, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_APullRetriesThroughAnOutageAndResumesItsDownload,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ARetryAfterThatIsTooLongFailsAtOnceAndSaysWhy,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheRegistrysErrorTextIsShownEscaped,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheTasksOfAJobShareOneManifestRequest,
];

const OUTAGE: Duration = Duration::from_secs(12);

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_APullRetriesThroughAnOutageAndResumesItsDownload(
    s: &Sandbox,
) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    let large = push_large_image(s);
    make_printing_image(s, "small", "");
    s.push("small", "small", "");

    // This registry breaks off in the large layer, and then answers 429 with Retry-After.
    let broke_at = Arc::new(OnceLock::<Instant>::new());
    let limited = Proxy::start(move |head| {
        let broke_at = broke_at.clone();
        match broke_at.get() {
            Some(at) if at.elapsed() < OUTAGE && head.contains("range: ") => {
                Reply::with_header("429 Too Many Requests", "Retry-After: 6")
            }
            Some(_) => Reply::forward(),
            None => Reply::InterruptAfter(
                MID_LAYER_BYTES,
                Box::new(move || broke_at.set(Instant::now()).is_err()),
            ),
        }
    });
    // This registry serves the manifest, and then answers 503 with no Retry-After.
    let failed_at = OnceLock::new();
    let faulty = Proxy::start_at("127.0.0.1:5002", move |head| {
        if head.contains("/blobs/") && failed_at.get_or_init(Instant::now).elapsed() < OUTAGE {
            return Reply::answer("503 Service Unavailable", "");
        }
        Reply::forward()
    });

    let first = s.berth_as(ANA, &format!("run {large}")).start();
    let second = s.berth_as(ANA, "run --image 127.0.0.1:5002/small").start();
    first.finish().exits(0, "the registry is busy");
    assert_eq!(second.finish().exits(0, "the registry is busy").stdout(), "small");
    // Two at most were refused, six seconds apart, and the last fetched the rest.
    assert!(matches!(limited.count("range: bytes="), 2 | 3));
    assert_eq!((limited.count("/manifests/"), faulty.count("/manifests/")), (1, 1));
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ARetryAfterThatIsTooLongFailsAtOnceAndSaysWhy(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _up = s.up("--pull-timeout 1m");
    let proxy = Proxy::start(|head| match head.split('/').nth(2) {
        Some("hours") => Reply::with_header("429 Too Many Requests", "Retry-After: 21600"),
        Some("minutes") => Reply::with_header("503 Service Unavailable", "Retry-After: 120"),
        _ => Reply::answer("200 OK", "{}"),
    });
    let run = |name: &str| s.berth_as(ANA, &format!("run --image {PROXY}/{name}"));
    run("hours").fails(125, "it asks for a wait of 6h, and a pull waits 5m in all");
    run("minutes").fails(125, "past the agent's --pull-timeout").exits(125, "503 Service");
    assert_eq!(proxy.count("/manifests/"), 2);
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheRegistrysErrorTextIsShownEscaped(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _up = s.up("");
    let _elsewhere =
        Proxy::start_at("127.0.0.1:5002", |_| Reply::answer("403 Forbidden", "internal"));
    let _proxy = Proxy::start(|head| {
        let licence =
            json!({"errors": [{"code": "DENIED", "message": "Accept the licence first"}]});
        match head.split('/').nth(2) {
            Some("json") => Reply::answer("403 Forbidden", &licence.to_string()),
            Some("plain") => {
                Reply::answer("402 Payment Required", "\u{feff}Over\r\n quota\x1b[2J\r\n")
            }
            Some("html") => Reply::answer("404 Not Found", "<html><TITLE>No such site</TITLE><p>a"),
            Some("long") => Reply::answer("400 Bad Request", &"é".repeat(100_000)),
            Some("moved") => {
                Reply::with_header("302 Found", "Location: http://127.0.0.1:5002/page")
            }
            _ => Reply::answer("200 OK", "{}"),
        }
    });
    let cases = [
        ("json", "it says: DENIED: Accept the licence first\n  help: ".to_owned()),
        ("plain", "it says: Over quota\\u{1b}[2J\n".to_owned()),
        ("html", "it says: No such site\n".to_owned()),
        ("long", format!("it says: {}...\n", "é".repeat(400))),
        ("moved", "5002, to which the registry redirects, refuses the request\n  help".to_owned()),
    ];
    for (job, (name, text)) in (1..).zip(cases) {
        s.berth_as(ANA, &format!("run --image {PROXY}/{name}")).fails(125, &text);
        let stored = s.show(job)["tasks"][0]["message"].as_str().unwrap().to_owned();
        assert!(stored.contains(&text), "{stored}");
    }
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheTasksOfAJobShareOneManifestRequest(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let _up = s.up("");
    make_printing_image(s, "amd64", "");
    make_index(s, "index");
    s.push("index", "moving", "--all");
    let is_public = Arc::new(AtomicBool::new(true));
    let gives_tokens = is_public.clone();
    let proxy = Proxy::start(move |head| match head {
        _ if head.contains("Bearer ticket") => Reply::forward(),
        _ if !head.starts_with("GET /token") => Reply::challenge(PROXY),
        _ if gives_tokens.load(Relaxed) => Reply::answer("200 OK", r#"{"token": "ticket"}"#),
        _ => Reply::answer("401 Unauthorized", ""),
    });
    // Returns the job's exit code, what its last task printed, and the manifest requests so far.
    let run = |user, words: &str| {
        let job =
            s.berth_as(user, &format!("submit --tasks 12 --image {PROXY}/{words}")).succeeds();
        let code = s.berth(&format!("wait {job}")).run().code;
        let printed = s.berth(&format!("logs {}.11", job.trim())).run().stdout();
        (code, printed, proxy.count("/manifests/"))
    };
    // One for the index, and one for this platform's manifest.
    assert_eq!(run(ANA, "moving"), (0, "amd64".to_owned(), 2));

    make_printing_image(s, "newer", "");
    s.push("newer", "moving", "");
    assert_eq!(run(ANA, "moving"), (0, "amd64".to_owned(), 2));
    assert_eq!(run(ANA, "moving --pull"), (0, "newer".to_owned(), 3));
    assert_eq!(run(ANA, "moving --pull --max-running 1"), (0, "newer".to_owned(), 4));
    assert_eq!(run(ANA, "missing"), (1, String::new(), 5));

    // A manifest that was fetched for one user is not reused for another.
    is_public.store(false, Relaxed);
    assert_eq!(run(BEN, "moving"), (1, String::new(), 5));
}
