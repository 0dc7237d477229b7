//! One suite for both stores, and then what only etcd can do wrong.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use tempfile::TempDir;
use tokio::{runtime::Handle, sync::oneshot};
use uuid::Uuid;

use super::{
    database::CHECKPOINT,
    etcd::{Etcd, EtcdError},
    *,
};
use crate::{
    master::{
        certificate_authority::AuthorityRecord,
        cluster::{Account, AgentChange, Cluster, Revocation, Settings, Snapshot},
    },
    model::{
        AgentMessage, JobSpec, JobState, Now, OsText, PartialSpec, Target, TaskSpec, Time, User,
        ledger::Day,
    },
    rpc::pb,
};

/// A real etcd on loopback, and a runtime for its clients.
struct Server {
    child: Child,
    url: String,
    runtime: Handle,
    _stop: oneshot::Sender<()>,
    _dir: TempDir,
}

impl Server {
    fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let any_port = "http://127.0.0.1:0";
        let mut command = Command::new("etcd");
        command.args(["--listen-client-urls", any_port, "--advertise-client-urls", any_port]);
        command.args([
            "--listen-peer-urls",
            any_port,
            "--heartbeat-interval=20",
            "--election-timeout=100",
        ]);
        let mut child =
            command.current_dir(&dir).process_group(0).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let line =
            log.find(|line| line.contains("serving") && line.contains("127.0.0.1:")).unwrap();
        let port: String = line
            .split("127.0.0.1:")
            .nth(1)
            .unwrap()
            .chars()
            .take_while(char::is_ascii_digit)
            .collect();
        std::thread::spawn(move || log.count());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel::<()>());
        std::thread::spawn(move || runtime.block_on(stopped));
        Self {
            child,
            url: format!("http://127.0.0.1:{port}"),
            runtime: handle,
            _stop: stop,
            _dir: dir,
        }
    }

    fn client(&self) -> Etcd {
        Etcd::new(etcd::Config {
            urls: vec![self.url.clone()],
            prefix: "/berth/".into(),
            authority: None,
            certificate: None,
            lease: Duration::from_secs(120),
            quota: 2 << 30,
        })
        .unwrap()
    }

    fn ctl(&self, words: &str) -> String {
        let mut command = Command::new("etcdctl");
        let output =
            command.args(["--endpoints", &self.url]).args(words.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn lead(&self, index: &Path) -> Result<Store, EtcdError> {
        self.lead_with(index, |_| ())
    }

    fn lead_with(
        &self,
        index: &Path,
        change: impl FnOnce(&mut etcd::Config),
    ) -> Result<Store, EtcdError> {
        let mut store = Store::open_index(index).unwrap();
        let mut etcd = self.client();
        change(&mut etcd.config);
        let elected = etcd::stand_by(&etcd, &mut store, Some("head:7070".into()), |_, _| ());
        self.runtime.block_on(elected).map(|leadership| store.leading(leadership))
    }

    fn depose(&self) {
        self.ctl("del /berth/leader");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// A store, and the cluster whose changes it takes.
struct Bench {
    store: Store,
    cluster: Cluster,
    server: Option<Server>,
    dir: TempDir,
}

fn restore(store: &mut Store) -> Cluster {
    let minute = Duration::from_secs(60);
    let settings = Settings {
        agent_timeout: minute,
        gang_patience: minute,
        queues: Arc::default(),
        has_peers: false,
        keep_environments: Duration::ZERO,
        idle_after: Duration::ZERO,
    };
    Cluster::restore(store.begin_epoch().unwrap(), settings, Now::default(), 1)
}

impl Bench {
    fn new(server: Option<Server>) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("berth.db");
        let mut store =
            server.as_ref().map_or_else(|| Store::open(&path).unwrap(), |s| s.lead(&path).unwrap());
        Self { cluster: restore(&mut store), store, server, dir }
    }

    /// On etcd, the next master has no copy to begin with.
    fn restart(&mut self) {
        self.store = match &self.server {
            Some(server) => {
                server.depose();
                server.lead(&self.dir.path().join(Uuid::new_v4().to_string())).unwrap()
            }
            None => Store::open(self.store.path()).unwrap(),
        };
        self.cluster = restore(&mut self.store);
    }

    fn change<T>(&mut self, work: impl FnOnce(&mut Cluster) -> T) -> T {
        let result = work(&mut self.cluster);
        self.store.commit(&self.cluster.finish_batch().changes).unwrap();
        result
    }

    fn submit(&mut self, task_count: u32, variable: OsText) -> u64 {
        let task = TaskSpec { environment: vec![variable], ..Default::default() };
        let spec = JobSpec { task_count, ..JobSpec::new("ü\"\n".into(), task) };
        self.change(|cluster| {
            cluster.submit(User::root(), spec, Some(Uuid::from_u128(task_count.into())))
        })
    }

    fn kill_at(&mut self, job: u64, now: i64) {
        self.cluster.set_time(Now { wall: Time(now), ..Now::default() });
        self.change(|cluster| cluster.kill(Target { job, index: None }, None));
    }

    /// All that is stored but the head.
    fn contents(&mut self) -> BTreeMap<String, String> {
        let mut query = self.store.connection.prepare(rows::EXPORT).unwrap();
        let rows = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
        rows.map(Result::unwrap).filter(|(key, _): &(String, _)| key != CHECKPOINT).collect()
    }
}

macro_rules! on_both_stores {
    ($($name:ident),* $(,)?) => {
        mod on_sqlite {
            $(#[test] fn $name() { super::$name(super::Bench::new(None)) })*
        }
        mod on_etcd {
            $(#[test] #[ignore = "needs etcd, which scripts/test installs"]
            fn $name() { super::$name(super::Bench::new(Some(super::Server::start()))) })*
        }
    };
}

on_both_stores![
    a_job_of_ten_thousand_tasks_is_stored_whole,
    the_largest_environment_is_kept_and_then_erased,
    an_environment_is_stored_once_until_its_last_job_ends,
    a_spec_outlives_its_job_and_its_secrets_do_not,
    an_earlier_format_is_upgraded_once,
    queries_find_jobs_by_request_state_and_end,
    jobs_expire_with_their_history_and_no_others,
    agents_tokens_and_the_authority_are_kept_and_removed,
    each_term_has_a_later_epoch_of_the_same_cluster,
];

fn a_job_of_ten_thousand_tasks_is_stored_whole(mut bench: Bench) {
    bench.submit(10_000, "A=1".into());
    let before = bench.contents();
    bench.restart();
    assert!(bench.contents() == before);
    let detail = bench.store.job_detail(1).unwrap().unwrap();
    assert_eq!(
        (detail.tasks.len(), detail.last_seq, bench.cluster.last_seq()),
        (10_000, 10_001, 10_001)
    );
}

fn the_largest_environment_is_kept_and_then_erased(mut bench: Bench) {
    let variable = OsText::from(&*"secret é".repeat((1 << 20) / 9));
    bench.submit(1, variable.clone());
    bench.restart();
    assert!(bench.store.load().unwrap().jobs[0].secrets.environment.variables[..] == [variable]);
    bench.kill_at(1, 5);
    bench.restart();
    assert!(!bench.contents().values().any(|value| value.contains("secret")));
}

fn an_environment_is_stored_once_until_its_last_job_ends(mut bench: Bench) {
    let copies = |bench: &mut Bench| {
        bench.contents().values().filter(|value| value.contains("A=shared")).count()
    };
    for variable in ["A=shared", "A=shared", "A=other", "A=shared"] {
        bench.submit(1, variable.into());
    }
    bench.kill_at(1, 5);
    bench.restart();
    bench.kill_at(2, 5);
    assert_eq!(copies(&mut bench), 1);
    let live = bench.store.load().unwrap().jobs;
    let variables = live.iter().map(|job| job.secrets.environment.variables[0].to_string());
    assert_eq!(variables.collect::<Vec<_>>(), ["A=other", "A=shared"]);
    bench.kill_at(4, 5);
    assert_eq!(copies(&mut bench), 0);
    bench.submit(1, "A=shared".into());
    assert_eq!(copies(&mut bench), 1);
}

fn a_spec_outlives_its_job_and_its_secrets_do_not(mut bench: Bench) {
    let request = |secret: &str| {
        let image = pb::Image {
            reference: "registry.test/app".into(),
            secret: secret.into(),
            pull: true,
            ..Default::default()
        };
        let environment = secret.lines().map(|value| format!("A={value}").into()).collect();
        let task = pb::TaskSpec {
            image: Some(image),
            environment,
            shm_bytes: Some(1 << 20),
            ..Default::default()
        };
        let request = pb::SubmitJobRequest { task: Some(task), retries: 7, ..Default::default() };
        JobSpec::try_from(request).unwrap()
    };
    bench.change(|cluster| cluster.submit(User::root(), request("hunter2"), None));
    bench.restart();
    let stored = bench.store.load().unwrap().jobs.remove(0);
    assert_eq!(stored.secrets.added_to(&stored.job.spec.task), request("hunter2").task);
    bench.kill_at(1, 5);
    bench.restart();
    assert_eq!(*bench.store.job(1).unwrap().unwrap().spec, request(""));
    assert!(!bench.contents().values().any(|value| value.contains("hunter2")));
}

/// Job 1 has ended, after two GPUs for an hour on each side of a midnight. Jobs 2 and 3 wait.
fn an_earlier_format_is_upgraded_once(mut bench: Bench) {
    use serde_json::json;
    const HOUR: i64 = 3_600_000;
    let task = TaskSpec {
        environment: vec!["A=old".into()],
        resources: [("gpus", "2".parse().unwrap())].into_iter().collect(),
        ..Default::default()
    };
    let mut entries = vec![(entry::Key::Other(entry::LEDGER_IS_FILLED.into()), None)];
    for id in 1..=3 {
        let (state, ended) = if id == 1 {
            (JobState::Completed, Some(25 * HOUR))
        } else {
            (JobState::Accepted, None)
        };
        let job = json!({
            "id": id, "name": "old", "user": User::root(), "queue": "root.default", "command": ["a"],
            "workdir": "/", "resources": task.resources, "task_count": 1, "state": state,
            "submitted": 0, "ended": ended, "outcome": {},
        });
        let mut first = crate::model::Task::new(crate::model::TaskId { job: id, index: 0 });
        if id == 1 {
            let attempt = json!({
                "attempt": 1, "id": Uuid::nil(), "agent": "a", "started": true,
                "placed": 23 * HOUR, "ended": ended,
            });
            first.attempts.push(serde_json::from_value(attempt).unwrap());
        } else {
            let rest = json!({"task": task, "retries": 4, "requeue": false});
            entries.push(entry::put(entry::Key::LegacySpec(id), &rest).unwrap());
        }
        entries.push(entry::put(entry::Key::Job(id), &job).unwrap());
        entries.push(entry::put(entry::Key::Task(first.id), &first).unwrap());
    }
    // The earlier format started in spite of damage to an ended job, and so must this one.
    let damaged =
        json!({"id": 4, "user": User::root(), "state": JobState::Completed, "ended": 99 * HOUR});
    entries.push(entry::put(entry::Key::Job(4), &damaged).unwrap());
    bench.store.commit_entries(&entries).unwrap();
    if let Some(server) = &bench.server {
        server.depose();
        let index = bench.dir.path().join("nearly-full");
        let mut store = server.lead_with(&index, |config| config.quota = 1).unwrap();
        assert!(matches!(store.begin_epoch(), Err(StoreError::EtcdFull)));
        assert!(server.ctl("get --prefix /berth/job/2/spec").contains("A=old"));
    }
    bench.restart();
    let upgraded = bench.contents();
    bench.restart();
    assert!(bench.contents() == upgraded);
    assert!(!upgraded.keys().any(|key| key.ends_with("/spec")));
    assert_eq!(upgraded.values().filter(|value| value.contains("A=old")).count(), 1);

    let ended = bench.store.job(1).unwrap().unwrap();
    assert_eq!(ended.partial_spec, Some(PartialSpec::SummaryWithoutLimits));
    assert_eq!(bench.store.expire(Time(26 * HOUR)).unwrap(), 1);
    bench.restart();
    let Snapshot { jobs, ledger, .. } = bench.store.load().unwrap();
    assert_eq!(jobs.len(), 2);
    for stored in jobs {
        assert_eq!((stored.job.spec.retries, stored.job.spec.requeue), (4, false));
        assert_eq!(stored.secrets.added_to(&stored.job.spec.task), task);
    }
    let days: Vec<_> = ledger.iter().map(|(key, time)| (key.day, time.granted_seconds)).collect();
    assert_eq!(days, [(Day(0), 7200.0), (Day(1), 7200.0)]);
}

fn queries_find_jobs_by_request_state_and_end(mut bench: Bench) {
    (1..=3).for_each(|tasks| _ = bench.submit(tasks, "A=1".into()));
    bench.kill_at(1, 10);
    bench.kill_at(2, 20);
    bench.restart();
    assert_eq!(bench.store.jobs_by_request(Uuid::from_u128(2)).unwrap()[0].id, 2);
    let all = JobFilter {
        includes_ended: true,
        user: Some("root".into()),
        state: None,
        not_ended_before: None,
    };
    for (filter, expected) in [
        (JobFilter { includes_ended: false, ..all.clone() }, &[3][..]),
        (JobFilter { state: Some(JobState::Killed), ..all.clone() }, &[1, 2]),
        (JobFilter { not_ended_before: Some(Time(15)), ..all.clone() }, &[2, 3]),
        (JobFilter { user: Some("ana".into()), ..all }, &[]),
    ] {
        let found = bench.store.jobs_after(0, &filter).unwrap();
        assert_eq!(found.iter().map(|job| job.id).collect::<Vec<_>>(), expected);
    }
}

fn jobs_expire_with_their_history_and_no_others(mut bench: Bench) {
    (0..10).for_each(|_| _ = bench.submit(1, "A=1".into()));
    bench.kill_at(1, 10);
    let last_of_first = bench.cluster.last_seq();
    bench.kill_at(10, 20);
    assert_eq!([15, 15].map(|cutoff| bench.store.expire(Time(cutoff)).unwrap()), [1, 0]);
    bench.restart();
    let page = bench.store.events_after(0, None).unwrap();
    assert_eq!((page.expired, page.events[0].job), (last_of_first, 2));
    assert!(bench.store.job(1).unwrap().is_none() && bench.store.job_detail(10).unwrap().is_some());
    assert!(!bench.contents().keys().any(|key| key.starts_with("job/1/")));
}

fn agents_tokens_and_the_authority_are_kept_and_removed(mut bench: Bench) {
    let authority = AuthorityRecord::generate().unwrap();
    bench.store.set_authority(&authority).unwrap();
    bench.change(|cluster| {
        for (session, (name, id)) in
            [("a", "old/1"), ("b", "b"), ("a", "new")].into_iter().enumerate()
        {
            let register = pb::Register {
                name: name.into(),
                agent_id: id.into(),
                boot_id: "boot".into(),
                ..Default::default()
            };
            cluster.change_agent(name, AgentChange::Remove).ok();
            cluster.on_agent_message(
                session as u64,
                AgentMessage::Register(Box::new(register.try_into().unwrap())),
            );
        }
        for name in ["ana", "ben"] {
            cluster.add_token(
                name.into(),
                Some(Account { name: name.into(), uid: 7 }),
                Duration::from_secs(9),
                2,
            );
            cluster.join(name, &format!("key-{name}"), None).unwrap();
        }
    });
    assert_eq!(bench.change(|cluster| cluster.revoke(&Revocation::User("ana".into()))), 2);
    bench.restart();
    let Snapshot { agents, removed_agents, credentials, .. } = bench.store.load().unwrap();
    assert_eq!(
        agents.iter().map(|agent| &*agent.info.id).collect::<std::collections::BTreeSet<_>>(),
        ["new", "b"].into()
    );
    assert_eq!(removed_agents, ["old/1".to_owned()].into());
    assert!(
        credentials.tokens.keys().eq(["ben"]) && credentials.certificates.keys().eq(["key-ben"])
    );
    assert!(bench.store.authority().unwrap() == Some(authority));
}

fn each_term_has_a_later_epoch_of_the_same_cluster(mut bench: Bench) {
    let first = bench.store.load().unwrap().head.term();
    bench.restart();
    assert!(first.is_before(&bench.store.load().unwrap().head.term()));
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_deposed_leader_writes_nothing_although_its_lease_runs_on() {
    let mut bench = Bench::new(Some(Server::start()));
    let server = bench.server.as_ref().unwrap();
    server.depose();
    let _next = server.lead(&bench.dir.path().join("next")).unwrap();
    bench.cluster.submit(User::root(), JobSpec::new(String::new(), TaskSpec::default()), None);
    let refused = bench.store.commit(&bench.cluster.finish_batch().changes);
    assert!(matches!(refused, Err(StoreError::Etcd(EtcdError::Deposed))));
    assert_eq!(server.ctl("get --prefix /berth/job/"), "");
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn an_old_copy_catches_up_with_or_without_the_history() {
    for is_compacted in [false, true] {
        let mut bench = Bench::new(Some(Server::start()));
        let old = bench.store.path().to_owned();
        bench.submit(1, "A=1".into());
        bench.restart();
        bench.kill_at(1, 5);
        bench.store.expire(Time(9)).unwrap();
        bench.submit(300, "A=1".into());
        let (expected, revision) =
            (bench.contents(), bench.store.checkpoint().unwrap().unwrap().revision);
        let server = bench.server.as_ref().unwrap();
        is_compacted.then(|| server.ctl(&format!("compact {revision}")));
        server.depose();
        bench.store = server.lead(&old).unwrap();
        assert!(bench.contents() == expected);
    }
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_copy_of_format_2_is_made_anew_because_it_may_lack_newer_keys() {
    let mut bench = Bench::new(Some(Server::start()));
    bench.submit(1, "A=1".into());
    let expected = bench.contents();
    let downgrade = "DROP TABLE secrets; DROP TABLE environments; PRAGMA user_version = 2";
    bench.store.connection.execute_batch(downgrade).unwrap();
    let server = bench.server.as_ref().unwrap();
    server.depose();
    bench.store = server.lead(bench.store.path()).unwrap();
    assert!(bench.contents() == expected);
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_record_too_large_for_etcd_is_refused_before_anything_is_written() {
    let mut bench = Bench::new(Some(Server::start()));
    let task = TaskSpec { environment: vec![OsText(vec![1; 1 << 19])], ..Default::default() };
    assert!(bench.store.check_fits(&task).is_err());
    bench.cluster.submit(User::root(), JobSpec::new(String::new(), task), None);
    assert!(matches!(
        bench.store.commit(&bench.cluster.finish_batch().changes),
        Err(StoreError::TooLarge(_))
    ));
    bench.restart();
    assert_eq!(bench.submit(1, "A=1".into()), 1);
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_move_is_whole_can_be_repeated_and_overwrites_no_cluster() {
    let mut bench = Bench::new(None);
    let server = Server::start();
    (1..4).for_each(|n| _ = bench.submit(n * 300, "A=1".into()));
    bench.kill_at(2, 5);
    let expected = bench.contents();
    let etcd = server.client();
    server.ctl("put /berth/format 1");
    let index = bench.dir.path().join("index");
    assert!(server.lead(&index).err().unwrap().to_string().contains("was cut short"));
    server.ctl("put /berth/job/9/spec left-over");
    let mut migrate = || server.runtime.block_on(etcd::migrate(&etcd, &mut bench.store));
    assert_eq!([migrate().unwrap(), migrate().unwrap()], [expected.len() + 1, 0]);

    let mut large = Bench::new(None);
    large.submit(1, OsText(vec![1; 1 << 19]));
    let refusal = server.runtime.block_on(etcd::migrate(&etcd, &mut large.store)).unwrap_err();
    let refusal = refusal.to_string();
    assert!(refusal.contains("the record environment/") && refusal.contains("is too large"));
    let mut other = Store::open(&bench.dir.path().join("other")).unwrap();
    let refusal = server.runtime.block_on(etcd::migrate(&etcd, &mut other)).unwrap_err();
    assert!(refusal.to_string().contains("has a cluster under /berth/ already"));
    bench.store = server.lead(&index).unwrap();
    assert!(bench.contents() == expected);

    server.ctl("put /berth/format 99");
    assert!(server.lead(&index).err().unwrap().to_string().contains("has format 99"));
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_copy_is_not_given_up_for_an_empty_etcd_or_another_cluster() {
    let mut bench = Bench::new(Some(Server::start()));
    bench.submit(1, "A=1".into());
    let (expected, path, other) =
        (bench.contents(), bench.store.path().to_owned(), Server::start());
    assert!(other.lead(&path).err().unwrap().to_string().contains("etcd has no cluster under"));
    other.lead(&bench.dir.path().join("other")).unwrap();
    assert!(other.lead(&path).err().unwrap().to_string().contains("etcd has another cluster"));
    assert!(bench.contents() == expected);
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_copy_of_a_history_that_a_restore_has_undone_is_made_anew() {
    let mut bench = Bench::new(Some(Server::start()));
    let head = bench.store.head_text().unwrap();
    let path = bench.store.path().to_owned();
    bench.change(|cluster| cluster.add_token("undone".into(), None, Duration::from_secs(9), 1));
    let (revision, restored) =
        (bench.store.checkpoint().unwrap().unwrap().revision, Server::start());
    // The same head at the same revision, but no token.
    restored.ctl(&format!("put /berth/head {head}"));
    (0..revision).for_each(|_| _ = restored.ctl("put /berth/format 1"));
    assert!(restored.lead(&path).unwrap().load().unwrap().credentials.tokens.is_empty());
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn jobs_are_refused_before_etcd_is_full_and_can_still_be_killed() {
    let mut bench = Bench::new(None);
    let server = Server::start();
    let index = bench.dir.path().join("index");
    bench.store = server.lead_with(&index, |config| config.quota = 1 << 20).unwrap();
    bench.cluster = restore(&mut bench.store);
    bench.store.check_fits(&()).unwrap();
    bench.submit(1, OsText(vec![b'a'; 800 << 10]));
    assert!(matches!(bench.store.check_fits(&()), Err(StoreError::EtcdFull)));
    bench.kill_at(1, 5);
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_leader_that_hangs_is_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start();
    let short_lease = |config: &mut etcd::Config| config.lease = Duration::from_secs(2);
    let mut hung = server.lead_with(&dir.path().join("first"), short_lease).unwrap();
    server.lead(&dir.path().join("second")).unwrap();
    assert!(matches!(hung.commit(&[]), Err(StoreError::Etcd(EtcdError::Deposed))));
}
