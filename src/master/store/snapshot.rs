//! Reads all that the state machine is restored from.

use std::{collections::BTreeMap, sync::Arc};

use rusqlite::{Connection, types::Type};

use super::{
    entry::{CREDENTIALS, LEDGER, RESERVATIONS, SecretsRecord, TOKENS},
    legacy,
    sql::{key, others, record, records, tasks_of},
};
use crate::{
    master::cluster::{Credentials, Snapshot, StoredJob},
    model::{
        Environment, Job, OsText, Secrets,
        ledger::{Charge, LedgerKey},
    },
};

/// By digest. Each is read once, however many jobs have it.
type Environments = BTreeMap<Arc<str>, Environment>;

const KEPT_ENVIRONMENTS: &str = "SELECT json_array(ended, job, secrets.record ->> 'environment')
    FROM secrets CROSS JOIN jobs ON job = id WHERE ended IS NOT NULL";

pub fn read(db: &Connection) -> rusqlite::Result<Snapshot> {
    let mut environments = Environments::new();
    let mut jobs = Vec::new();
    let mut live_jobs = db.prepare("SELECT record FROM jobs WHERE ended IS NULL")?;
    for job in live_jobs.query_map([], legacy::parse_job)? {
        jobs.push(read_job(db, job?, &mut environments)?);
    }
    let mut removed = db.prepare("SELECT id FROM removed_agents")?;
    Ok(Snapshot {
        head: record(db, "SELECT record FROM head", [])?,
        agents: records(db, "SELECT record FROM agents", [])?,
        removed_agents: removed.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?,
        credentials: Credentials {
            tokens: others(db, TOKENS)?,
            certificates: others(db, CREDENTIALS)?,
        },
        ledger: others::<(LedgerKey, Charge)>(db, LEDGER)?.into_values().collect(),
        reservations: others(db, RESERVATIONS)?,
        jobs,
        kept_environments: records(db, KEPT_ENVIRONMENTS, [])?.into_iter().collect(),
    })
}

fn read_job(
    db: &Connection,
    mut job: Job,
    environments: &mut Environments,
) -> rusqlite::Result<StoredJob> {
    let id = [key(job.id)];
    let secrets = if job.partial_spec.is_some() {
        let rest = record(db, "SELECT record FROM specs WHERE job = ?", id)?;
        let Secrets { environment, login } = legacy::complete_spec(&mut job, rest);
        let shared = environments.entry(environment.digest.clone()).or_insert(environment);
        Secrets { environment: shared.clone(), login }
    } else {
        let SecretsRecord { environment, login } =
            record(db, "SELECT record FROM secrets WHERE job = ?", id)?;
        Secrets { environment: read_environment(db, environment, environments)?, login }
    };
    let tasks = tasks_of(db, job.id)?;
    if tasks.len() != job.spec.task_count as usize {
        let cause = format!("tasks of job {} are missing", job.id);
        return Err(rusqlite::Error::FromSqlConversionFailure(0, Type::Text, cause.into()));
    }
    Ok(StoredJob { job, secrets, tasks })
}

fn read_environment(
    db: &Connection,
    digest: Arc<str>,
    environments: &mut Environments,
) -> rusqlite::Result<Environment> {
    if let Some(known) = environments.get(&digest) {
        return Ok(known.clone());
    }
    let variables: Vec<OsText> =
        record(db, "SELECT record FROM environments WHERE digest = ?", [&*digest])?;
    let environment = Environment { digest: digest.clone(), variables: variables.into() };
    environments.insert(digest, environment.clone());
    Ok(environment)
}
