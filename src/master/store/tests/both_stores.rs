//! What holds for SQLite and for etcd.

use super::*;

macro_rules! on_both_stores {
    ($($name:ident),* $(,)?) => {
        mod on_sqlite {
            $(#[test] fn $name() { super::$name(super::TestStore::new(None)) })*
        }
        mod on_etcd {
            $(#[test] #[ignore = "needs etcd, which scripts/test installs"]
            fn $name() { super::$name(super::TestStore::new(Some(super::Server::start()))) })*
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

fn a_job_of_ten_thousand_tasks_is_stored_whole(mut test: TestStore) {
    test.submit(10_000, "A=1".into());
    let before = test.contents();
    test.restart();
    assert!(test.contents() == before);
    let detail = test.store.job_detail(1).unwrap().unwrap();
    assert_eq!(
        (detail.tasks.len(), detail.last_seq, test.cluster.last_seq()),
        (10_000, 10_001, 10_001)
    );
}

fn the_largest_environment_is_kept_and_then_erased(mut test: TestStore) {
    let variable = OsText::from(&*"secret é".repeat((1 << 20) / 9));
    test.submit(1, variable.clone());
    test.restart();
    assert!(test.store.load().unwrap().jobs[0].secrets.environment.variables[..] == [variable]);
    test.kill_at(1, 5);
    test.restart();
    assert!(!test.contents().values().any(|value| value.contains("secret")));
}

fn an_environment_is_stored_once_until_its_last_job_ends(mut test: TestStore) {
    let copies = |test: &mut TestStore| {
        test.contents().values().filter(|value| value.contains("A=shared")).count()
    };
    for variable in ["A=shared", "A=shared", "A=other", "A=shared"] {
        test.submit(1, variable.into());
    }
    test.kill_at(1, 5);
    test.restart();
    test.kill_at(2, 5);
    assert_eq!(copies(&mut test), 1);
    let live = test.store.load().unwrap().jobs;
    let variables = live.iter().map(|job| job.secrets.environment.variables[0].to_string());
    assert_eq!(variables.collect::<Vec<_>>(), ["A=other", "A=shared"]);
    test.kill_at(4, 5);
    assert_eq!(copies(&mut test), 0);
    test.submit(1, "A=shared".into());
    assert_eq!(copies(&mut test), 1);
}

fn a_spec_outlives_its_job_and_its_secrets_do_not(mut test: TestStore) {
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
    test.change(|cluster| cluster.submit(User::root(), request("hunter2"), None));
    test.restart();
    let stored = test.store.load().unwrap().jobs.remove(0);
    assert_eq!(stored.secrets.added_to(&stored.job.spec.task), request("hunter2").task);
    test.kill_at(1, 5);
    test.restart();
    assert_eq!(*test.store.job(1).unwrap().unwrap().spec, request(""));
    assert!(!test.contents().values().any(|value| value.contains("hunter2")));
}

/// Job 1 has ended, after two GPUs for an hour on each side of a midnight. Jobs 2 and 3 wait.
fn an_earlier_format_is_upgraded_once(mut test: TestStore) {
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
    test.store.commit_entries(&entries).unwrap();
    if let Some(server) = &test.server {
        server.depose();
        let index = test.dir.path().join("nearly-full");
        let mut store = server.lead_with(&index, |config| config.quota = 1).unwrap();
        assert!(matches!(store.begin_epoch(), Err(StoreError::EtcdFull)));
        assert!(server.ctl("get --prefix /berth/job/2/spec").contains("A=old"));
    }
    test.restart();
    let upgraded = test.contents();
    test.restart();
    assert!(test.contents() == upgraded);
    assert!(!upgraded.keys().any(|key| key.ends_with("/spec")));
    assert_eq!(upgraded.values().filter(|value| value.contains("A=old")).count(), 1);

    let ended = test.store.job(1).unwrap().unwrap();
    assert_eq!(ended.partial_spec, Some(PartialSpec::SummaryWithoutLimits));
    assert_eq!(test.store.expire(Time(26 * HOUR)).unwrap(), 1);
    test.restart();
    let Snapshot { jobs, ledger, .. } = test.store.load().unwrap();
    assert_eq!(jobs.len(), 2);
    for stored in jobs {
        assert_eq!((stored.job.spec.retries, stored.job.spec.requeue), (4, false));
        assert_eq!(stored.secrets.added_to(&stored.job.spec.task), task);
    }
    let days: Vec<_> = ledger.iter().map(|(key, time)| (key.day, time.granted_seconds)).collect();
    assert_eq!(days, [(Day(0), 7200.0), (Day(1), 7200.0)]);
}

fn queries_find_jobs_by_request_state_and_end(mut test: TestStore) {
    (1..=3).for_each(|tasks| _ = test.submit(tasks, "A=1".into()));
    test.kill_at(1, 10);
    test.kill_at(2, 20);
    test.restart();
    assert_eq!(test.store.jobs_by_request(Uuid::from_u128(2)).unwrap()[0].id, 2);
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
        let found = test.store.jobs_after(0, &filter).unwrap();
        assert_eq!(found.iter().map(|job| job.id).collect::<Vec<_>>(), expected);
    }
}

fn jobs_expire_with_their_history_and_no_others(mut test: TestStore) {
    (0..10).for_each(|_| _ = test.submit(1, "A=1".into()));
    test.kill_at(1, 10);
    let last_of_first = test.cluster.last_seq();
    test.kill_at(10, 20);
    assert_eq!([15, 15].map(|cutoff| test.store.expire(Time(cutoff)).unwrap()), [1, 0]);
    test.restart();
    let page = test.store.events_after(0, None).unwrap();
    assert_eq!((page.expired, page.events[0].job), (last_of_first, 2));
    assert!(test.store.job(1).unwrap().is_none() && test.store.job_detail(10).unwrap().is_some());
    assert!(!test.contents().keys().any(|key| key.starts_with("job/1/")));
}

fn agents_tokens_and_the_authority_are_kept_and_removed(mut test: TestStore) {
    let authority = AuthorityRecord::generate().unwrap();
    test.store.set_authority(&authority).unwrap();
    test.change(|cluster| {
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
    assert_eq!(test.change(|cluster| cluster.revoke(&Revocation::User("ana".into()))), 2);
    test.restart();
    let Snapshot { agents, removed_agents, credentials, .. } = test.store.load().unwrap();
    assert_eq!(
        agents.iter().map(|agent| &*agent.info.id).collect::<std::collections::BTreeSet<_>>(),
        ["new", "b"].into()
    );
    assert_eq!(removed_agents, ["old/1".to_owned()].into());
    assert!(
        credentials.tokens.keys().eq(["ben"]) && credentials.certificates.keys().eq(["key-ben"])
    );
    assert!(test.store.authority().unwrap() == Some(authority));
}

fn each_term_has_a_later_epoch_of_the_same_cluster(mut test: TestStore) {
    let first = test.store.load().unwrap().head.term();
    test.restart();
    assert!(first.is_before(&test.store.load().unwrap().head.term()));
}
