//! What each released format stored opens whole, and a later format is left alone.

mod common;

use std::{fs, path::Path};

use common::{Master, berth, expect};
use serde_json::Value;
use tempfile::TempDir;

const STORE: &str = "state/master/berth.db";

fn with_store_of(fixture: &Path) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir_all(dir.path().join("state/master")).unwrap();
    fs::write(dir.path().join(STORE), fs::read(fixture.join(STORE)).unwrap()).unwrap();
    dir
}

fn fixtures() -> Vec<std::path::PathBuf> {
    let all = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")).unwrap();
    let mut paths: Vec<_> = all.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.file_name().unwrap().as_encoded_bytes().starts_with(b"format-"));
    paths.sort();
    paths
}

/// A later version may add fields.
#[track_caller]
fn assert_includes(now: &Value, then: &Value) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            // Only the owner and root are shown these, and any user runs this test.
            let is_shown =
                |key: &str| !["command", "workdir"].contains(&key) || !now[key].is_null();
            then.iter()
                .filter(|(key, _)| is_shown(key))
                .for_each(|(key, then)| assert_includes(&now[key], then));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_includes(now, then));
        }
        _ => assert_eq!(now, then),
    }
}

#[test]
fn every_fixture_shows_what_it_showed_when_it_was_made() {
    assert!(!fixtures().is_empty());
    for fixture in fixtures() {
        let master = Master::start_in(with_store_of(&fixture));
        for (words, file) in
            [("show 1", "job-1"), ("show 2", "job-2"), ("show 3", "job-3"), ("agents", "agents")]
        {
            let then = fs::read_to_string(fixture.join(file).with_extension("json")).unwrap();
            assert_includes(&master.json(&format!("{words} --json")), &then.parse().unwrap());
        }
        assert_eq!(master.ask("submit -- true"), "4\n");
    }
}

#[test]
fn a_newer_or_damaged_store_is_refused_untouched() {
    type Spoil = fn(&Path);
    let cases: [(Spoil, &str); 3] = [
        (|store| sql(store, "PRAGMA user_version = 99"), "berth.db has format 99"),
        (|store| fs::write(store, "damage".repeat(1000)).unwrap(), "berth.db is damaged"),
        (|store| sql(store, "UPDATE tasks SET record = '{' WHERE job = 3"), "berth.db is damaged"),
    ];
    for (spoil, complaint) in cases {
        let dir = with_store_of(fixtures().last().unwrap());
        spoil(&dir.path().join(STORE));
        let before = fs::read(dir.path().join(STORE)).unwrap();
        expect(&mut berth(&dir, "master --state-dir state --socket master.sock"), 1, complaint);
        assert!(fs::read(dir.path().join(STORE)).unwrap() == before, "{complaint}");
    }
}

fn sql(store: &Path, statement: &str) {
    rusqlite::Connection::open(store).unwrap().execute_batch(statement).unwrap();
}
