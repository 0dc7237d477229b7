//! The master opens the store of each earlier format, and refuses a newer or damaged one without
//! changing it.

mod common;

use std::{
    fs,
    path::{Path, PathBuf},
};

use common::{Master, assert_exits, berth};
use serde_json::Value;
use tempfile::TempDir;

const STORE: &str = "state/master/berth.db";

/// A temporary directory with a copy of the fixture's store.
fn copy_store_of(fixture: &Path) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir_all(dir.path().join("state/master")).unwrap();
    fs::write(dir.path().join(STORE), fs::read(fixture.join(STORE)).unwrap()).unwrap();
    dir
}

/// The `format-N` fixtures, oldest first.
fn fixtures() -> Vec<PathBuf> {
    let all = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")).unwrap();
    let mut paths: Vec<_> = all.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.file_name().unwrap().as_encoded_bytes().starts_with(b"format-"));
    paths.sort();
    paths
}

/// Each field of `recorded` is in `current`, with the same value. New fields are allowed.
#[track_caller]
fn assert_compatible(current: &Value, recorded: &Value) {
    match (current, recorded) {
        (Value::Object(current), Value::Object(recorded)) => {
            for (key, recorded) in recorded {
                // Only the job's owner and root see these, and any user may run this test.
                let is_hidden = ["command", "workdir"].contains(&&**key) && current[key].is_null();
                if !is_hidden {
                    assert_compatible(&current[key], recorded);
                }
            }
        }
        (Value::Array(current), Value::Array(recorded)) if current.len() == recorded.len() => {
            for (current, recorded) in current.iter().zip(recorded) {
                assert_compatible(current, recorded);
            }
        }
        _ => assert_eq!(current, recorded),
    }
}

#[test]
fn every_fixture_shows_what_it_showed_when_it_was_made() {
    assert!(!fixtures().is_empty());
    for fixture in fixtures() {
        let master = Master::start_in(copy_store_of(&fixture));
        for (words, file) in
            [("show 1", "job-1"), ("show 2", "job-2"), ("show 3", "job-3"), ("agents", "agents")]
        {
            let recorded = fs::read_to_string(fixture.join(file).with_extension("json")).unwrap();
            let current = master.json(&format!("{words} --json"));
            assert_compatible(&current, &recorded.parse().unwrap());
        }
        assert_eq!(master.succeeds("submit -- true"), "4\n");
    }
}

#[test]
fn a_newer_or_damaged_store_is_refused_untouched() {
    type Damage = fn(&Path);
    let cases: [(Damage, &str); 3] = [
        (|store| execute_sql(store, "PRAGMA user_version = 99"), "berth.db has format 99"),
        (|store| fs::write(store, "damage".repeat(1000)).unwrap(), "berth.db is damaged"),
        (
            |store| execute_sql(store, "UPDATE tasks SET record = '{' WHERE job = 3"),
            "berth.db is damaged",
        ),
    ];
    for (damage, message) in cases {
        let dir = copy_store_of(fixtures().last().unwrap());
        damage(&dir.path().join(STORE));
        let before = fs::read(dir.path().join(STORE)).unwrap();
        assert_exits(&mut berth(&dir, "master --state-dir state --socket master.sock"), 1, message);
        assert!(fs::read(dir.path().join(STORE)).unwrap() == before, "{message}");
    }
}

fn execute_sql(store: &Path, statement: &str) {
    rusqlite::Connection::open(store).unwrap().execute_batch(statement).unwrap();
}
