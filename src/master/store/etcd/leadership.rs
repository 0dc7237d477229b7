//! A leader's lease in etcd, and writes that succeed only while it holds that lease.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::JoinSet};

use super::{
    Etcd, EtcdError, database_size,
    metadata_keys::LEADER_KEY,
    pb::{self, compare::Expected, operation::Kind},
};
use crate::{master::store::entry::Entry, os::crash_point, rpc::Backoff};

/// etcd's defaults are 128 operations and 1.5 MiB, and each transaction also writes the leader's key.
const MAX_OPERATIONS: usize = 120;
const TRANSACTION_BYTES: usize = 512 << 10;

const RENEWALS_IN_LEASE: u32 = 5;
/// A leader that has done nothing for this many leases, as on a disk that hangs, stops renewing.
const MAX_IDLE_LEASES: u32 = 6;

/// How often in a row etcd may fail to report its size before the last known size is dropped. Kept
/// for ever, that size could only grow, and would end in refusing all jobs.
const MAX_MISSED_SIZES: u64 = 3;

/// A batch too large for one transaction is first written under this prefix, in parts.
const INTENT: &str = "intent/";
/// Its value is the number of parts. Once it is there, the batch counts as stored.
const INTENT_IS_WHOLE: &str = "intent/whole";

/// The value of the leader's key.
#[derive(Clone, Serialize, Deserialize)]
pub struct LeaderRecord {
    /// Where the leader listens for other hosts, if it does.
    pub address: Option<String>,
    lease: i64,
    /// Counts transactions. Each requires the one before, so none can be applied twice or late.
    serial: u64,
}

/// A moment in etcd's history. After a restore from a backup the same revision can come again, but
/// not with the same value in the leader's key.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub revision: i64,
    #[serde(rename = "seat")]
    pub(super) leader: Option<String>,
}

pub struct Leadership {
    etcd: Etcd,
    record: LeaderRecord,
    /// When the lease ends. It is counted from before each request, so etcd's own end is no earlier.
    expiry: watch::Receiver<Instant>,
    /// The moment of this leader's last transaction.
    pub checkpoint: Checkpoint,
    gauges: Arc<Gauges>,
    _renewal: JoinSet<()>,
}

#[derive(Default)]
struct Gauges {
    idle_renewals: AtomicU32,
    /// What etcd last reported, plus what this leader has written since.
    used_bytes: AtomicU64,
    /// The serial of the last transaction which etcd has confirmed.
    serial: AtomicU64,
}

/// Keys with their new values, or with none.
type Batch = BTreeMap<String, Option<String>>;

impl Leadership {
    /// `None` if another master leads.
    pub async fn campaign(etcd: &Etcd, address: Option<String>) -> Result<Option<Self>, EtcdError> {
        let outcome = Self::acquire(etcd, address).await;
        if outcome.is_err() {
            etcd.revoke_lease().await;
        }
        match outcome {
            Err(EtcdError::Deposed) => Ok(None),
            won => won.map(Some),
        }
    }

    async fn acquire(etcd: &Etcd, address: Option<String>) -> Result<Self, EtcdError> {
        let gauges = Arc::<Gauges>::default();
        gauges.used_bytes.store(database_size::used_bytes(etcd).await?.unwrap_or(0), Relaxed);
        let asked = Instant::now();
        let lease = etcd.grant_lease().await?;
        let (renewed, expiry) = watch::channel(asked + seconds(&lease));
        let mut renewal = JoinSet::new();
        renewal.spawn_on(renew(etcd.clone(), lease.id, renewed, gauges.clone()), &etcd.runtime);
        let mut leadership = Self {
            etcd: etcd.clone(),
            record: LeaderRecord { address, lease: lease.id, serial: 0 },
            expiry,
            checkpoint: Checkpoint::default(),
            gauges,
            _renewal: renewal,
        };
        leadership.transact(Vec::new()).await?;
        Ok(leadership)
    }

    /// A quarter of the quota is kept for existing jobs: a full etcd takes no write, not even a new
    /// leader's first.
    pub fn has_room_for_jobs(&self) -> bool {
        self.gauges.used_bytes.load(Relaxed) < self.etcd.config.quota / 4 * 3
    }

    /// A tenth of the quota is left for etcd's own overhead.
    pub fn has_room_for(&self, bytes: u64) -> bool {
        self.gauges.used_bytes.load(Relaxed) + bytes < self.etcd.config.quota / 10 * 9
    }

    pub fn check_lease(&self) -> Result<(), EtcdError> {
        self.gauges.idle_renewals.store(0, Relaxed);
        (Instant::now() < *self.expiry.borrow()).then_some(()).ok_or(EtcdError::Deposed)
    }

    /// Blocks. After an error the entries may be stored or not, but never in part.
    pub fn commit(&mut self, entries: &[Entry]) -> Result<(), EtcdError> {
        let batch = entries.iter().map(|(key, value)| (key.to_string(), value.clone())).collect();
        self.etcd.runtime.clone().block_on(self.write_atomically(batch))
    }

    async fn write_atomically(&mut self, batch: Batch) -> Result<(), EtcdError> {
        let transactions = self.transactions(batch.clone());
        if transactions.len() <= 1 {
            return self.write(batch).await;
        }
        let text = serde_json::to_string(&batch)?;
        let mut parts = 0;
        let mut rest = text.as_str();
        while !rest.is_empty() {
            let (part, after) = rest.split_at(rest.floor_char_boundary(TRANSACTION_BYTES));
            self.transact(vec![self.etcd.put(&format!("{INTENT}{parts}"), part.to_owned())])
                .await?;
            rest = after;
            parts += 1;
        }
        crash_point::reach("etcd:intent-written");
        self.transact(vec![self.etcd.put(INTENT_IS_WHOLE, parts.to_string())]).await?;
        for operations in transactions {
            self.transact(operations).await?;
            crash_point::reach("etcd:intent-partly-applied");
        }
        self.transact(vec![self.etcd.delete(INTENT)]).await
    }

    /// Finishes or drops a large batch that the last leader was in the middle of.
    pub async fn recover_intent(&mut self) -> Result<(), EtcdError> {
        if let Some(parts) = self.etcd.get(INTENT_IS_WHOLE, 0).await? {
            let mut text = String::new();
            for part in 0..serde_json::from_str::<u32>(&parts)? {
                text.extend(self.etcd.get(&format!("{INTENT}{part}"), 0).await?);
            }
            self.write(serde_json::from_str(&text)?).await?;
        }
        self.transact(vec![self.etcd.delete(INTENT)]).await
    }

    /// Writes in as many transactions as it takes, and so not atomically.
    pub async fn write(&mut self, batch: Batch) -> Result<(), EtcdError> {
        for operations in self.transactions(batch) {
            self.transact(operations).await?;
        }
        Ok(())
    }

    fn transactions(&self, batch: Batch) -> Vec<Vec<pb::Operation>> {
        let mut transactions: Vec<Vec<pb::Operation>> = Vec::new();
        let mut bytes = 0;
        for (key, value) in batch {
            let operation =
                value.map_or_else(|| self.etcd.delete(&key), |value| self.etcd.put(&key, value));
            let size = operation.encoded_len();
            bytes += size;
            match transactions.last_mut() {
                Some(last) if last.len() < MAX_OPERATIONS && bytes <= TRANSACTION_BYTES => {
                    last.push(operation)
                }
                _ => {
                    transactions.push(vec![operation]);
                    bytes = size;
                }
            }
        }
        transactions
    }

    /// Tries until etcd answers or the lease has run out.
    async fn transact(&mut self, mut success: Vec<pb::Operation>) -> Result<(), EtcdError> {
        let key = self.etcd.key(LEADER_KEY);
        let next = LeaderRecord { serial: self.record.serial + 1, ..self.record.clone() };
        let (target, expected) = match self.record.serial {
            0 => (pb::compare::Target::Version, Expected::Version(0)),
            _ => {
                (pb::compare::Target::Value, Expected::Value(serde_json::to_string(&self.record)?))
            }
        };
        let value = serde_json::to_string(&next)?;
        let operation = |kind| pb::Operation { kind: Some(kind) };
        success.push(operation(Kind::Put(pb::Put {
            key: key.clone(),
            value: value.clone(),
            lease: next.lease,
        })));
        let request = pb::TxnRequest {
            compare: vec![pb::Compare {
                target: target.into(),
                key: key.clone(),
                expected: Some(expected),
            }],
            success,
            failure: vec![operation(Kind::Range(pb::RangeRequest { key, ..Default::default() }))],
        };
        self.gauges.used_bytes.fetch_add(request.encoded_len() as u64, Relaxed);
        let mut backoff = Backoff::default();
        let began = Instant::now();
        let mut response = loop {
            self.check_lease()?;
            match self.etcd.transact(&request).await {
                // An etcd that is full renews leases, and refuses writes for ever.
                Err(EtcdError::Unavailable(_)) if began.elapsed() < self.etcd.config.lease => {
                    backoff.pause().await
                }
                answer => break answer?,
            }
        };
        // If the leader's key is as we would have left it, an earlier try got through.
        let leader = response.responses.pop().and_then(|result| result.range?.kvs.pop());
        let revision = match leader {
            _ if response.succeeded => response.header.unwrap_or_default().revision,
            Some(leader) if leader.value == value => leader.mod_revision,
            _ => return Err(EtcdError::Deposed),
        };
        self.gauges.serial.store(next.serial, Relaxed);
        self.record = next;
        self.checkpoint = Checkpoint { revision, leader: Some(value) };
        Ok(())
    }
}

fn seconds(lease: &pb::LeaseAnswer) -> Duration {
    Duration::from_secs(lease.seconds.clamp(0, u32::MAX.into()) as u64)
}

async fn renew(etcd: Etcd, id: i64, expiry: watch::Sender<Instant>, gauges: Arc<Gauges>) {
    let period = etcd.config.lease / RENEWALS_IN_LEASE;
    let keep_lease = async {
        while gauges.idle_renewals.fetch_add(1, Relaxed) < MAX_IDLE_LEASES * RENEWALS_IN_LEASE {
            tokio::time::sleep(period).await;
            let asked = Instant::now();
            match etcd.renew_lease(id).await {
                Ok(lease) => drop(expiry.send_replace(asked + seconds(&lease))),
                Err(error) => tracing::warn!("cannot renew the lease: {error}"),
            }
        }
        tracing::error!("this master has hung, and lets its lease run out");
    };
    let measure = async {
        let mut misses = 0;
        loop {
            tokio::time::sleep(period).await;
            let Ok(used) = database_size::used_bytes(&etcd).await else { continue };
            misses = if used.is_some() { 0 } else { misses + 1 };
            if misses == MAX_MISSED_SIZES {
                tracing::warn!("{}", database_size::UNKNOWN);
            }
            if used.is_some() || misses >= MAX_MISSED_SIZES {
                gauges.used_bytes.store(used.unwrap_or(0), Relaxed);
            }
        }
    };
    // A backup has the lease too, so only the leader's key shows that etcd was restored.
    let check_leader_key = async {
        loop {
            tokio::time::sleep(period).await;
            let serial = gauges.serial.load(Relaxed);
            let Ok(leader) = etcd.get(LEADER_KEY, 0).await else { continue };
            let leader =
                leader.and_then(|leader| serde_json::from_str::<LeaderRecord>(&leader).ok());
            if serial > 0
                && !leader.is_some_and(|leader| leader.lease == id && leader.serial >= serial)
            {
                break expiry.send_replace(Instant::now());
            }
        }
    };
    tokio::select! {
        () = keep_lease => {}
        () = measure => {}
        _ = check_leader_key => {}
    }
}
