//! The web page, in a real browser.

use serde_json::json;

use crate::{
    monitoring::{MARKUP_NAME, http_request, up_with_page},
    support::{ANA, Browser, CommandExt, Network, ROOT, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_NETNS_CHROMIUM_ThePageEscapesTextAndUpdatesItself,
    ROOT_CGROUPS_NETNS_CHROMIUM_AJobsPageHasFailuresFirstAndEveryAttempt,
    ROOT_CGROUPS_NETNS_CHROMIUM_AnyJobCanBeFoundAndTheReaderKeepsTheirPlace,
    ROOT_CGROUPS_NETNS_CHROMIUM_ThirteenHostsShowAllAndOnlyWhatCanBeGrantedIsFree,
];

/// The text of each element that matches.
fn texts(browser: &mut Browser, selector: &str) -> Vec<String> {
    let all = browser.evaluate(&format!(
        "[...document.querySelectorAll({})].map(one => one.innerText)",
        json!(selector)
    ));
    serde_json::from_value(all).unwrap()
}

/// JavaScript that tells whether the first element that matches is wholly in the window.
fn is_in_view(selector: &str) -> String {
    format!(
        "(box => box.height > 0 && box.top >= 0 && box.bottom <= innerHeight + 1)(document.querySelector('{selector}').getBoundingClientRect())"
    )
}

fn ROOT_CGROUPS_NETNS_CHROMIUM_ThePageEscapesTextAndUpdatesItself(s: &Sandbox) {
    let _network = Network::new(s, 1);
    s.tell_driver(0, "use", "97 2");
    let (up, address) = up_with_page(s, "");
    let mut submit =
        s.berth_as(ANA, &format!("submit --gpus 1 --name {MARKUP_NAME} --env KEY=secret -- sh -c"));
    submit.arg("echo secret; exec sleep 600").succeeds();
    s.berth_as(ANA, "run --name plain -- ./secret").fails(127, "secret");
    s.berth_as(ANA, "run --workdir /secret -- true").fails(125, "secret");
    let mut browser = Browser::open(s, &format!("http://{address}/"));
    browser.until(".gpu.granted", "97%");
    browser.until(".gpu.granted a", "ana 1.0");
    browser.until(
        ".gpu.granted",
        &format!("2/{} MiB", s.berth("gpus --json").json()[0]["memory_mib"]),
    );
    browser.until("td", MARKUP_NAME);
    assert_eq!(browser.evaluate("[document.title, document.images.length]"), json!(["Berth", 0]));
    let position = "getComputedStyle(document.querySelector('.gpu')).position";
    assert_eq!(browser.evaluate(position), "relative", "the style sheet is not in force");
    for page in ["GET /", "GET /job-1", "GET /job-2", "GET /job-3"] {
        let (status, body) = http_request(&address, page);
        assert!(status == "200" && !body.contains("secret") && !body.contains("://"), "{body}");
    }

    browser.visit(&format!("http://{address}/job-1"));
    browser.until("td", "TASK_RUNNING");
    s.berth("kill 1").succeeds();
    browser.until("td", "TASK_KILLED");
    s.wait("1 --state KILLED");
    drop(up);
    browser.until("#stale:not([hidden])", "out of date");
    browser.close();
}

fn ROOT_CGROUPS_NETNS_CHROMIUM_AJobsPageHasFailuresFirstAndEveryAttempt(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let (_up, address) = up_with_page(s, "");
    let script =
        "test $BERTH_TASK_INDEX != 250 && { test $BERTH_TASK_INDEX != 280 || ! mkdir once; }";
    s.job(ROOT, "run -q --tasks 300 --max-running 8 --retries 1", script).fails(1, "");
    let mut browser = Browser::open(s, &format!("http://{address}/job-1"));
    let rows = texts(&mut browser, "#task-table tbody tr");
    let summary = |row: &String| row.split('\t').take(4).collect::<Vec<_>>().join(" ");
    assert_eq!(
        rows[..5].iter().map(summary).collect::<Vec<_>>(),
        [
            "1.250 2 node1 TASK_FAILED",
            "1.250 1 node1 TASK_FAILED",
            "1.280 2 node1 TASK_FINISHED",
            "1.280 1 node1 TASK_FAILED",
            "1.0 1 node1 TASK_FINISHED"
        ]
    );
    browser.visit(&format!("http://{address}/job-1?page=3"));
    browser.until("#task-table td", "1.299");

    browser.visit(&format!("http://{address}/job-2"));
    browser.until("main", "there is no job 2");
    // The page has been fetched again by the time that it shows the job.
    browser.evaluate("new MutationObserver(() => window.wasStale ||= !stale.hidden).observe(stale, {attributes: true})");
    browser.evaluate("new Promise(done => { const real = fetch; let count = 0; fetch = (...all) => (++count == 2 && done(), real(...all)); })");
    s.berth("run -- true").succeeds();
    browser.until("td", "COMPLETED");
    assert_eq!(browser.evaluate("!!window.wasStale"), false);
    browser.close();
}

fn ROOT_CGROUPS_NETNS_CHROMIUM_AnyJobCanBeFoundAndTheReaderKeepsTheirPlace(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let (up, address) = up_with_page(s, "");
    s.submit("--gpus 4 --time 2h30m", "exec sleep 600");
    s.wait("1 --state RUNNING");
    s.shell(
        ANA,
        "for n in $(seq 2 250); do berth submit --gpus 4 --time 1h --name run$n -- true; done",
    )
    .succeeds();
    let mut browser = Browser::open(s, &format!("http://{address}/"));
    let ids = |browser: &mut Browser| texts(browser, "#live a");
    assert_eq!(ids(&mut browser)[..2], ["250", "249"]);
    browser.navigate_by("document.querySelector('[name=user]').value = 'ANA'; document.querySelector('button').click()");
    browser.navigate_by("next.click()");
    browser.navigate_by("next.click()");
    assert_eq!(browser.evaluate("location.search"), "?q=&user=ana&queue=&state=&page=3");
    assert_eq!(ids(&mut browser).last().unwrap(), "2");
    browser.until("#live-2", "starts in about 2h");
    browser.visit(&format!("http://{address}/?q=Run17&state=accepted"));
    assert_eq!(ids(&mut browser).len(), 11);

    browser.resize(375, 667);
    browser.evaluate("document.querySelector('#live-17 a').focus(); live.scrollLeft = 200; document.querySelector('[name=queue]').value = 'half'");
    s.berth("kill 179").succeeds();
    s.submit("--gpus 4 --name run17b", "true");
    browser.until("#live", "run17b");
    let kept = "[live.scrollLeft, document.activeElement.textContent, document.querySelector('[name=queue]').value]";
    assert_eq!(browser.evaluate(kept), json!([200, "17", "half"]));
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), true);

    browser.evaluate(
        "getSelection().selectAllChildren(lately); scrollTo(0, document.body.scrollHeight)",
    );
    browser.until("#stale:not([hidden])", "paused while text is selected");
    assert_eq!(browser.evaluate(&is_in_view("#stale")), true);
    browser.evaluate("getSelection().removeAllRanges()");
    browser.until("#stale[hidden]", "");
    s.berth("kill --user ana").succeeds();
    s.berth("kill 251 1").succeeds();
    s.wait("1 --state KILLED");
    drop(up);
    browser.until("#stale:not([hidden])", "does not answer");
    assert_eq!(browser.evaluate(&format!("scrollY > 0 && {}", is_in_view("#stale"))), true);
    browser.close();
}

fn ROOT_CGROUPS_NETNS_CHROMIUM_ThirteenHostsShowAllAndOnlyWhatCanBeGrantedIsFree(s: &Sandbox) {
    let _network = Network::new(s, 1);
    s.write("queues.yaml", "queues: [{name: default}, {name: owners, guaranteed: {gpus: 8}}]");
    s.tell_driver(0, "use", "0 2");
    let (_up, address) = up_with_page(s, "--queues queues.yaml --idle-after 100ms");
    let name = |n| format!("node{n}.in-the-second-basement-of-the-old-physics-building.example");
    let mut agents: Vec<_> = (2..=13)
        .map(|n| s.agent(&format!("--name {} --state-dir state{n} --simulate-gpus 1", name(n))))
        .collect();
    s.job(ANA, "submit --gpus 1 --on node1", "exec sleep 600").succeeds();
    s.berth(&format!("agents drain {} --reason", name(2)))
        .arg("its second fan rattles, and a new one is on its way")
        .succeeds();
    agents.pop();
    let mut browser = Browser::open(s, &format!("http://{address}/"));
    browser.until(".key.free", "13 free");
    browser.until(".gpu.idle", "idle for");
    let hosts = texts(&mut browser, "#hosts.many .host");
    assert!(hosts[0].contains("ana 1.0") && hosts[0].contains("idle for"), "{hosts:?}");
    assert!(hosts[1].contains("on its way") && hosts[12].contains("disconnected"), "{hosts:?}");
    assert!((2..=13).all(|n| hosts[n - 1].starts_with(&name(n))), "{hosts:?}");
    let is_clipped = "[...document.querySelectorAll('.host h3, .host p, .gpu div')].some(one => one.scrollWidth > one.clientWidth)";
    assert_eq!(browser.evaluate(is_clipped), false);
    assert_eq!(s.berth("gpus").succeeds().matches("FREE").count(), 13);

    let borrowers = texts(&mut browser, "#queue-table tr:has(.warning) td:first-child");
    assert_eq!(borrowers, ["root.default"]);
    browser.until("#chart .key", "root.default");
    assert_eq!(browser.evaluate("[...document.querySelectorAll('#chart rect')].slice(5).some(bar => bar.getBoundingClientRect().height > 40)"), true);
    browser.close();
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
}
