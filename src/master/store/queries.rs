//! What clients ask of the store.

use rusqlite::{Connection, Params, params};
use uuid::Uuid;

use super::{
    Store, StoreError,
    entry::audit_key,
    legacy::parse_job,
    sql::{key, record, records, tasks_of},
};
use crate::{
    master::cluster::Head,
    model::{AuditEntry, Event, Job, JobId, JobState, OsText, Task, TaskId, Time},
};

/// Listings come a page at a time, so that their cost in memory does not grow with the history.
const PAGE: u32 = 256;
const PAGE_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct JobFilter {
    pub includes_ended: bool,
    pub user: Option<String>,
    pub state: Option<JobState>,
    pub not_ended_before: Option<Time>,
}

pub struct JobDetail {
    pub job: Job,
    pub tasks: Vec<Task>,
    pub last_seq: u64,
}

pub struct EventPage {
    pub events: Vec<Event>,
    /// The greatest `seq` that has expired.
    pub expired: u64,
    pub last_seq: u64,
    pub is_last: bool,
}

impl Store {
    pub fn job(&mut self, id: JobId) -> Result<Option<Job>, StoreError> {
        self.with(|db| job(db, id))
    }

    pub fn jobs_by_request(&mut self, request_id: Uuid) -> Result<Vec<Job>, StoreError> {
        self.with(|db| {
            jobs(db, "SELECT record FROM jobs WHERE request_id = ?", [request_id.to_string()])
        })
    }

    /// `None` once it has been erased.
    pub fn environment_of(&mut self, job: JobId) -> Result<Option<Vec<OsText>>, StoreError> {
        let sql = "SELECT record FROM environments
            WHERE digest = (SELECT record ->> 'environment' FROM secrets WHERE job = ?)";
        self.with(|db| Ok(records(db, sql, [key(job)])?.pop()))
    }

    pub fn task(&mut self, id: TaskId) -> Result<Option<Task>, StoreError> {
        let sql = "SELECT record FROM tasks WHERE job = ? AND idx = ?";
        self.with(|db| Ok(records(db, sql, params![key(id.job), id.index])?.pop()))
    }

    pub fn tasks(&mut self, job: JobId) -> Result<Vec<Task>, StoreError> {
        self.with(|db| tasks_of(db, job))
    }

    /// The jobs that ended last, the latest first.
    pub fn last_ended(&mut self, count: u32) -> Result<Vec<Job>, StoreError> {
        self.with(|db| {
            jobs(
                db,
                "SELECT record FROM jobs WHERE ended IS NOT NULL ORDER BY ended DESC LIMIT ?",
                [count],
            )
        })
    }

    /// The job's last events, in order.
    pub fn last_events(&mut self, job: JobId, count: u32) -> Result<Vec<Event>, StoreError> {
        let sql = "SELECT record FROM (SELECT * FROM events WHERE job = ? ORDER BY seq DESC LIMIT ?) ORDER BY seq";
        self.with(|db| records(db, sql, params![key(job), count]))
    }

    pub fn last_end_before(&mut self, time: Time) -> Result<Option<Time>, StoreError> {
        let sql = "SELECT json_quote(ended) FROM jobs WHERE ended < ? ORDER BY ended DESC LIMIT 1";
        self.with(|db| Ok(records(db, sql, [time.0])?.pop().map(Time)))
    }

    pub fn job_detail(&mut self, id: JobId) -> Result<Option<JobDetail>, StoreError> {
        self.atomically(|db| {
            let Some(job) = job(db, id)? else { return Ok(None) };
            let last: Event = record(
                db,
                "SELECT record FROM events WHERE job = ? ORDER BY seq DESC LIMIT 1",
                [key(id)],
            )?;
            Ok(Some(JobDetail { tasks: tasks_of(db, id)?, job, last_seq: last.seq }))
        })
    }

    /// The next page of jobs; empty at the end.
    pub fn jobs_after(&mut self, after: JobId, filter: &JobFilter) -> Result<Vec<Job>, StoreError> {
        let live = if filter.includes_ended { "" } else { "ended IS NULL AND" };
        let sql = format!(
            "SELECT record FROM jobs WHERE {live} id > ?1 AND (?2 IS NULL OR user = ?2)
             AND (?3 IS NULL OR state = ?3) AND (?4 IS NULL OR ended IS NULL OR ended >= ?4)
             ORDER BY id LIMIT {PAGE}"
        );
        let state = filter.state.map(|state| state.to_string());
        let since = filter.not_ended_before.map(|time| time.0);
        self.with(|db| {
            let mut query = db.prepare_cached(&sql)?;
            let mut rows = query.query(params![key(after), filter.user, state, since])?;
            let mut jobs = Vec::new();
            let mut bytes = 0;
            while bytes < PAGE_BYTES
                && let Some(row) = rows.next()?
            {
                bytes += row.get_ref(0)?.as_bytes()?.len();
                jobs.push(parse_job(row)?);
            }
            Ok(jobs)
        })
    }

    /// The next page of the audit log, each entry with its key. It is empty at the end.
    pub fn audit_after(&mut self, key: &str) -> Result<Vec<(String, AuditEntry)>, StoreError> {
        let sql = "SELECT json_array(key, json(record)) FROM others WHERE key > ? AND key < ? ORDER BY key LIMIT ?";
        self.with(|db| records(db, sql, params![key, audit_key(Time(i64::MAX)), PAGE]))
    }

    pub fn events_after(
        &mut self,
        after: u64,
        job: Option<JobId>,
    ) -> Result<EventPage, StoreError> {
        self.atomically(|db| {
            let events: Vec<Event> = match job {
                Some(job) => {
                    let sql =
                        "SELECT record FROM events WHERE job = ? AND seq > ? ORDER BY seq LIMIT ?";
                    records(db, sql, params![key(job), key(after), PAGE])?
                }
                None => {
                    let sql = "SELECT record FROM events WHERE seq > ? ORDER BY seq LIMIT ?";
                    records(db, sql, params![key(after), PAGE])?
                }
            };
            Ok(EventPage {
                is_last: events.len() < PAGE as usize,
                events,
                expired: record(db, "SELECT CAST(seq AS TEXT) FROM expired", [])?,
                last_seq: record::<Head>(db, "SELECT record FROM head", [])?.last_seq,
            })
        })
    }
}

fn job(db: &Connection, id: JobId) -> rusqlite::Result<Option<Job>> {
    Ok(jobs(db, "SELECT record FROM jobs WHERE id = ?", [key(id)])?.pop())
}

fn jobs(db: &Connection, sql: &str, params: impl Params) -> rusqlite::Result<Vec<Job>> {
    db.prepare_cached(sql)?.query_map(params, parse_job)?.collect()
}
