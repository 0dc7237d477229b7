//! Statements, and the JSON records that they give.

use std::collections::BTreeMap;

use rusqlite::{Connection, Params, types::Type};
use serde::de::DeserializeOwned;

use crate::model::Task;

/// The records in `others` whose keys begin with `kind`, by the rest of the key.
pub fn others<T: DeserializeOwned>(
    db: &Connection,
    kind: &str,
) -> rusqlite::Result<BTreeMap<String, T>> {
    let mut query = db.prepare(
        "SELECT record, substr(key, length(?1) + 1) FROM others WHERE instr(key, ?1) = 1",
    )?;
    query.query_map([kind], |row| Ok((row.get(1)?, parse(row)?)))?.collect()
}

/// An id as SQLite takes it. Its integers are signed, so a larger id from a client finds nothing.
pub fn key(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

pub fn execute(db: &Connection, sql: &str, params: impl Params) -> rusqlite::Result<()> {
    db.prepare_cached(sql)?.execute(params).map(drop)
}

pub fn parse<T: DeserializeOwned>(row: &rusqlite::Row<'_>) -> rusqlite::Result<T> {
    serde_json::from_slice(row.get_ref(0)?.as_bytes()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}

pub fn records<T: DeserializeOwned>(
    db: &Connection,
    sql: &str,
    params: impl Params,
) -> rusqlite::Result<Vec<T>> {
    db.prepare_cached(sql)?.query_map(params, parse)?.collect()
}

pub fn record<T: DeserializeOwned>(
    db: &Connection,
    sql: &str,
    params: impl Params,
) -> rusqlite::Result<T> {
    records(db, sql, params)?.pop().ok_or(rusqlite::Error::QueryReturnedNoRows)
}

pub fn tasks_of(db: &Connection, job: u64) -> rusqlite::Result<Vec<Task>> {
    records(db, "SELECT record FROM tasks WHERE job = ? ORDER BY idx", [key(job)])
}
