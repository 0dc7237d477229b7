use std::time::Duration;

use super::{queues, yaml};
use crate::model::{Gang, JobSpec, Queues, Resources, TaskSpec, User};

const EXAMPLE: &str = include_str!("../../examples/queues.yaml");

fn load(text: &str) -> Result<Queues, String> {
    let queues = yaml::parse(text).and_then(|root| queues::interpret(&root));
    queues.map_err(|problem| format!("{}: {}", problem.line, problem.message))
}

fn names(text: &str) -> Vec<String> {
    load(text).unwrap().0.into_iter().map(|queue| queue.name).collect()
}

#[test]
fn line_endings_boms_case_and_spelling_variants_do_not_change_the_result() {
    for text in [
        EXAMPLE.replace('\n', "\r\n"),
        format!("\u{feff}{EXAMPLE}"),
        format!("\n---\n{}\n...\n", EXAMPLE.replace('\n', "  \n\n# a comment\n")),
        EXAMPLE.replace("512G", "524288").replace("64G", "64GiB"),
        EXAMPLE.replace("max_per_user", "Max-Per-User").replace("gpus:", "GPUs:"),
        EXAMPLE
            .replace("name: research", "name: root.research")
            .replace("name: vision", "name: research.vision"),
    ] {
        assert_eq!(load(&text).unwrap(), load(EXAMPLE).unwrap(), "{text}");
    }
}

#[test]
fn the_default_queue_exists_unless_the_file_has_children_and_names_none() {
    for text in ["max: {gpus: 1}", "queues:", "queues: []"] {
        assert_eq!(names(text), ["root", "root.default"]);
    }
    assert_eq!(names("queues: [{name: 007}, {name: no}]"), ["root", "root.007", "root.no"]);
}

#[test]
fn aliases_and_merge_keys_are_followed() {
    let merged =
        "queues: [&a {name: a, weight: 2, max: &m {gpus: 1}}, {<<: *a, name: b, guaranteed: *m}]";
    let plain = "queues: [{name: a, weight: 2, max: {gpus: 1}}, {name: b, weight: 2, max: {gpus: 1}, guaranteed: {gpus: 1}}]";
    assert_eq!(load(merged).unwrap(), load(plain).unwrap());
}

#[test]
fn each_error_names_its_line() {
    // The "billion laughs": each alias expands to ten of the one before.
    let laughs: String =
        (1..9).map(|n| format!("k{n}: &k{n} [{}]\n", format!("*k{},", n - 1).repeat(10))).collect();
    let chain: String = (1..40).map(|n| format!("k{n}: &k{n} [*k{}]\n", n - 1)).collect();
    for (text, expected) in [
        ("queues:\n- name: a\n  wieght: 2", "3: unknown key `wieght`"),
        ("queues:\n- name: a\n- name: A", "3: there is a queue root.A already"),
        ("max: {}\nmax: {}", "2: the key `max` is on line 1 already"),
        ("max: {}\nMAX: {}", "2: the key `max` comes twice"),
        ("queues:\n- weight: 1", "2: this queue has no `name`"),
        ("queues:\n- name: a.b", "2: `a.b` is not a name for a queue in root"),
        ("# nothing", "1: the file is empty"),
        ("queues:\n  a: {}", "2: `queues` is a list"),
        ("max: {gpus:2}", "1: `gpus:2` is not the name"),
        ("max: {memory: 4G}", "1: there is no resource `memory`"),
        ("name: research", "1: the top level is the queue root"),
        (
            "guaranteed: {gpus: 3}\nqueues:\n- {name: a, guaranteed: {gpus: 2}}\n- name: b\n  queues: [{name: c, guaranteed: {gpus: 2}}]",
            "4: with this queue, those under root are guaranteed 4 gpus, and it has only 3",
        ),
        (
            "max: {gpus: 1}\nqueues:\n- name: a\n  guaranteed: {gpus: 2}",
            "4: a guarantee of 2 gpus is above",
        ),
        ("\nmax: {gpu: 1}", "2: there is no resource `gpu`; write `gpus`"),
        ("max: {gpus: 0.5}", "1: GPUs are counted whole"),
        ("max: {mem: 4X}", "1: bad value `4X`: expected a size"),
        ("max: 4", "1: expected `key: value` entries"),
        ("max_time: 30", "1: bad value `30`: a bare number"),
        ("max_time: 1h\ndefault_time: 2h", "2: default_time is longer"),
        ("weight: 0", "1: a weight is more than 0"),
        ("users: ana, ben", "1: write several names as a list"),
        ("queues:\n\t- name: a", "2: this is not YAML"),
        ("max: {}\n---\nmax: {}", "3: a second document"),
        ("&a [*a]", "1: an alias cannot contain itself"),
        (&"[".repeat(100), "1: this is nested deeper than the limit of 32"),
        (&format!("k0: &k0 ha\n{chain}"), "34: this is nested deeper"),
        (&format!("k0: &k0 ha\n{laughs}"), "8: with its aliases written out"),
        (
            &(0..1000).fold("queues:".to_owned(), |text, n| text + &format!("\n- name: q{n}")),
            "1001: there may be 1000",
        ),
    ] {
        let error = load(text).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_queue_admits_its_members_within_its_limits_and_gives_its_defaults() {
    let file = "{max_time: 2h, max: {gpus: 4}, queues: [{name: ml, users: [ana], groups: [70], default_time: 1h, \
                default_per_gpu: {cpus: 8, mem: 1G}, max_priority: 1, queues: [{name: vision, max_grace: 5s}]}]}";
    let user = |name: &str, groups: Vec<u32>| User { name: name.into(), uid: 5, gid: 5, groups };
    let admit = |user: &User, change: fn(&mut JobSpec)| {
        let resources = "cpus:1;gpus:2".parse::<Resources>().unwrap().total();
        let task = TaskSpec { resources, grace: Duration::from_secs(30), ..Default::default() };
        let mut spec = JobSpec { queue: "ML.vision".into(), ..JobSpec::new(String::new(), task) };
        change(&mut spec);
        match load(file).unwrap().admit(user, spec) {
            Ok(JobSpec { queue, task, .. }) => {
                format!("{queue} {} {:?} {:?}", task.resources, task.time_limit, task.grace)
            }
            Err(refusal) => refusal.to_string(),
        }
    };
    const HARD: Gang = Gang { is_hard: true, timeout: Some(Duration::ZERO), one_per_host: false };
    let ana = user("ana", vec![]);
    let admitted = "root.ml.vision cpus:1;gpus:2;mem:2048 Some(3600s) 5s";
    for (answer, expected) in [
        (admit(&ana, |_| ()), admitted),
        (admit(&user("ben", vec![70]), |job| job.placement.priority = 1), admitted),
        (admit(&User::root(), |job| job.placement.priority = 2), admitted),
        (admit(&ana, |job| job.has_default_cpus = true), "root.ml.vision cpus:16;"),
        (admit(&user("ben", vec![]), |_| ()), "ben may not submit to queue root.ml\n"),
        (
            admit(&ana, |job| job.placement.priority = 2),
            "queue root.ml.vision allows a priority of 1",
        ),
        (
            admit(&ana, |job| job.task.time_limit = Some(Duration::MAX)),
            "queue root.ml.vision allows a time of 2h",
        ),
        (admit(&ana, |job| job.queue = "ml".into()), "queue root.ml holds other queues"),
        (admit(&ana, |job| job.queue = "default".into()), admitted),
        (admit(&ana, |job| job.queue = "other".into()), "there is no queue root.other"),
        (
            admit(&user("ben", vec![]), |job| job.queue = "default".into()),
            "there is no queue root.default",
        ),
        (admit(&ana, |job| job.task_count = 3), admitted),
        (
            admit(&ana, |job| {
                job.task_count = 3;
                job.placement.gang = Some(Gang { is_hard: false, ..HARD });
            }),
            admitted,
        ),
        (
            admit(&ana, |job| {
                job.task_count = 3;
                job.placement.gang = Some(HARD);
            }),
            "the job needs 6 gpus at once, and queue root has a max of 4 gpus",
        ),
    ] {
        assert!(answer.starts_with(expected), "{answer}");
    }
}

#[test]
fn merge_keys_may_copy_only_so_much() {
    let keys: String = (0..20_000).map(|n| format!("k{n}: 1,")).collect();
    let text = format!("a: &a {{{keys}}}\nb: [{}]", "{<<: *a},".repeat(400));
    assert_eq!(load(&text).unwrap_err(), "2: `<<` may copy 100000 entries at most, in all");
}

#[test]
fn a_no_break_space_is_named_with_its_line() {
    for (text, line) in [
        ("max_time:\u{a0}1h\nmax_grace: 1m\n", 1),
        ("max_grace: 1m\nmax_time:\u{a0}1h\n\n# comment\nweight: 1\n", 2),
        ("max_time:\u{a0}1h", 1),
        ("max_time\u{a0}: 1h", 1),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let error = yaml::read(file.path(), queues::interpret).err();
        let is_named = |error: yaml::FileError| {
            error.to_string().contains(&format!("line {line} has a no-break space (U+00A0)"))
        };
        assert!(error.is_some_and(is_named), "{text:?}");
    }
}
