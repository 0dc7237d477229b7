//! What only etcd can do wrong.

use super::*;

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_deposed_leader_writes_nothing_although_its_lease_runs_on() {
    let mut test = TestStore::new(Some(Server::start()));
    let server = test.server.as_ref().unwrap();
    server.depose();
    let _next = server.lead(&test.dir.path().join("next")).unwrap();
    test.cluster.submit(User::root(), JobSpec::new(String::new(), TaskSpec::default()), None);
    let refused = test.store.commit(&test.cluster.finish_batch().changes);
    assert!(matches!(refused, Err(StoreError::Etcd(EtcdError::Deposed))));
    assert_eq!(server.ctl("get --prefix /berth/job/"), "");
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn an_old_copy_catches_up_with_or_without_the_history() {
    for is_compacted in [false, true] {
        let mut test = TestStore::new(Some(Server::start()));
        let old = test.store.path().to_owned();
        test.submit(1, "A=1".into());
        test.restart();
        test.kill_at(1, 5);
        test.store.expire(Time(9)).unwrap();
        test.submit(300, "A=1".into());
        let (expected, revision) =
            (test.contents(), test.store.checkpoint().unwrap().unwrap().revision);
        let server = test.server.as_ref().unwrap();
        is_compacted.then(|| server.ctl(&format!("compact {revision}")));
        server.depose();
        test.store = server.lead(&old).unwrap();
        assert!(test.contents() == expected);
    }
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_copy_of_format_2_is_made_anew_because_it_may_lack_newer_keys() {
    let mut test = TestStore::new(Some(Server::start()));
    test.submit(1, "A=1".into());
    let expected = test.contents();
    let downgrade = "DROP TABLE secrets; DROP TABLE environments; PRAGMA user_version = 2";
    test.store.connection.execute_batch(downgrade).unwrap();
    let server = test.server.as_ref().unwrap();
    server.depose();
    test.store = server.lead(test.store.path()).unwrap();
    assert!(test.contents() == expected);
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_record_too_large_for_etcd_is_refused_before_anything_is_written() {
    let mut test = TestStore::new(Some(Server::start()));
    let task = TaskSpec { environment: vec![OsText(vec![1; 1 << 19])], ..Default::default() };
    assert!(test.store.check_fits(&task).is_err());
    test.cluster.submit(User::root(), JobSpec::new(String::new(), task), None);
    assert!(matches!(
        test.store.commit(&test.cluster.finish_batch().changes),
        Err(StoreError::TooLarge(_))
    ));
    test.restart();
    assert_eq!(test.submit(1, "A=1".into()), 1);
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_move_is_whole_can_be_repeated_and_overwrites_no_cluster() {
    let mut test = TestStore::new(None);
    let server = Server::start();
    (1..4).for_each(|n| _ = test.submit(n * 300, "A=1".into()));
    test.kill_at(2, 5);
    let expected = test.contents();
    let etcd = server.client();
    server.ctl("put /berth/format 1");
    let index = test.dir.path().join("index");
    assert!(server.lead(&index).err().unwrap().to_string().contains("was cut short"));
    server.ctl("put /berth/job/9/spec left-over");
    let mut migrate = || server.runtime.block_on(etcd::migrate(&etcd, &mut test.store));
    assert_eq!([migrate().unwrap(), migrate().unwrap()], [expected.len() + 1, 0]);

    let mut large = TestStore::new(None);
    large.submit(1, OsText(vec![1; 1 << 19]));
    let refusal = server.runtime.block_on(etcd::migrate(&etcd, &mut large.store)).unwrap_err();
    let refusal = refusal.to_string();
    assert!(refusal.contains("the record environment/") && refusal.contains("is too large"));
    let mut other = Store::open(&test.dir.path().join("other")).unwrap();
    let refusal = server.runtime.block_on(etcd::migrate(&etcd, &mut other)).unwrap_err();
    assert!(refusal.to_string().contains("has a cluster under /berth/ already"));
    test.store = server.lead(&index).unwrap();
    assert!(test.contents() == expected);

    server.ctl("put /berth/format 99");
    assert!(server.lead(&index).err().unwrap().to_string().contains("has format 99"));
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_copy_is_not_given_up_for_an_empty_etcd_or_another_cluster() {
    let mut test = TestStore::new(Some(Server::start()));
    test.submit(1, "A=1".into());
    let (expected, path, other) = (test.contents(), test.store.path().to_owned(), Server::start());
    assert!(other.lead(&path).err().unwrap().to_string().contains("etcd has no cluster under"));
    other.lead(&test.dir.path().join("other")).unwrap();
    assert!(other.lead(&path).err().unwrap().to_string().contains("etcd has another cluster"));
    assert!(test.contents() == expected);
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn a_copy_of_a_history_that_a_restore_has_undone_is_made_anew() {
    let mut test = TestStore::new(Some(Server::start()));
    let head = test.store.head_text().unwrap();
    let path = test.store.path().to_owned();
    test.change(|cluster| cluster.add_token("undone".into(), None, Duration::from_secs(9), 1));
    let (revision, restored) =
        (test.store.checkpoint().unwrap().unwrap().revision, Server::start());
    // The same head at the same revision, but no token.
    restored.ctl(&format!("put /berth/head {head}"));
    (0..revision).for_each(|_| _ = restored.ctl("put /berth/format 1"));
    assert!(restored.lead(&path).unwrap().load().unwrap().credentials.tokens.is_empty());
}

#[test]
#[ignore = "needs etcd, which scripts/test installs"]
fn jobs_are_refused_before_etcd_is_full_and_can_still_be_killed() {
    let mut test = TestStore::new(None);
    let server = Server::start();
    let index = test.dir.path().join("index");
    test.store = server.lead_with(&index, |config| config.quota = 1 << 20).unwrap();
    test.cluster = restore(&mut test.store);
    test.store.check_fits(&()).unwrap();
    test.submit(1, OsText(vec![b'a'; 800 << 10]));
    assert!(matches!(test.store.check_fits(&()), Err(StoreError::EtcdFull)));
    test.kill_at(1, 5);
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
