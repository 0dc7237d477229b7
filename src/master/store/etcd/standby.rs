//! A standby: it keeps its copy of etcd up to date, and campaigns whenever there is no leader.

use tokio::time::{Instant, timeout, timeout_at};
use tonic::Streaming;

use super::{
    Checkpoint, Etcd, EtcdError, LeaderRecord, Leadership,
    error_strings::is_denial,
    metadata_keys::{FORMAT, FORMAT_KEY, LEADER_KEY},
    pb,
};
use crate::{
    master::{
        cluster::Head,
        store::{
            Store,
            entry::{Entry, Key},
        },
    },
    rpc::transport,
};

const MAX_KEYS_IN_PAGE: i64 = 2048;

struct Mirror<'a> {
    etcd: &'a Etcd,
    index: &'a mut Store,
    revision: i64,
    changes: Streaming<pb::WatchResponse>,
}

/// Returns once this master leads and `index` is whole. Until then, `on_leader` is told who leads.
pub async fn stand_by(
    etcd: &Etcd,
    index: &mut Store,
    address: Option<String>,
    mut on_leader: impl FnMut(&mut Store, Option<LeaderRecord>),
) -> Result<Leadership, EtcdError> {
    check_format(etcd).await?;
    let checkpoint = index.checkpoint()?;
    if checkpoint.is_some() {
        check_same_cluster(etcd, index).await?;
    }
    let revision = match checkpoint {
        Some(checkpoint) if is_copy_of(etcd, index, &checkpoint).await? => checkpoint.revision,
        _ => copy_all(etcd, index).await?,
    };
    let mut mirror = Mirror { etcd, index, revision, changes: etcd.watch_after(revision).await? };
    loop {
        let request = pb::RangeRequest { key: etcd.key(LEADER_KEY), ..Default::default() };
        let leader = etcd.range(request).await?.kvs.pop();
        // Each write changes the leader's key, so this also shows whether the watch is alive.
        mirror.catch_up(leader.as_ref().map_or(0, |leader| leader.mod_revision)).await?;
        let leader: Option<LeaderRecord> =
            leader.map(|leader| serde_json::from_str(&leader.value)).transpose()?;
        if address.is_none() && mirror.index.authority()?.is_some() {
            let why = "other hosts could not reach this master if it led\n  help: give --listen HOST:PORT";
            return Err(EtcdError::Refused(why.into()));
        }
        if leader.is_some() {
            on_leader(mirror.index, leader);
            mirror.follow_until(Instant::now() + etcd.call_timeout()).await?;
        } else if let Some(mut leadership) = Leadership::campaign(etcd, address.clone()).await? {
            on_leader(mirror.index, None);
            let taken = mirror.take_over(&mut leadership).await;
            if taken.is_err() {
                etcd.revoke_lease().await;
            }
            return taken.map(|()| leadership);
        }
    }
}

/// Refuses a later format. Returns whether etcd has a cluster, or part of one.
pub(super) async fn check_format(etcd: &Etcd) -> Result<bool, EtcdError> {
    let found: Option<u32> =
        etcd.get(FORMAT_KEY, 0).await?.map(|text| serde_json::from_str(&text)).transpose()?;
    match found {
        Some(found) if found > FORMAT => Err(EtcdError::Refused(format!(
            "the cluster in etcd has format {found}, and this version of Berth reads up to {FORMAT}\n  \
             help: install the newer version again"
        ))),
        _ => Ok(found.is_some()),
    }
}

/// The masters' copies may be all that is left of a cluster, so none is overwritten by another.
async fn check_same_cluster(etcd: &Etcd, index: &mut Store) -> Result<(), EtcdError> {
    let Ok(own) = index.head_text() else { return Ok(()) };
    let id = |head: &str| serde_json::from_str(head).map(|head: Head| head.cluster_id);
    let found = etcd.get(&Key::Head.to_string(), 0).await?.as_deref().map(id).transpose()?;
    if found == Some(id(&own)?) {
        return Ok(());
    }
    Err(EtcdError::Refused(format!(
        "etcd has {} cluster under {}, and this master has a copy of one\n  help: check --etcd and \
         --etcd-prefix, or restore etcd; to give that cluster up, delete {}",
        if found.is_some() { "another" } else { "no" },
        etcd.config.prefix,
        index.path.display()
    )))
}

/// Whether the copy can catch up from its checkpoint. It cannot if etcd has been compacted past
/// that, or restored from a backup.
async fn is_copy_of(
    etcd: &Etcd,
    index: &mut Store,
    checkpoint: &Checkpoint,
) -> Result<bool, EtcdError> {
    let head = Key::Head.to_string();
    let leader = etcd.get(LEADER_KEY, checkpoint.revision);
    match tokio::try_join!(etcd.get(&head, checkpoint.revision), leader) {
        Err(EtcdError::NoSuchRevision) => Ok(false),
        found => Ok(found? == (index.head_text().ok(), checkpoint.leader.clone())),
    }
}

async fn copy_all(etcd: &Etcd, index: &mut Store) -> Result<i64, EtcdError> {
    tracing::info!("copying the cluster from etcd");
    let (key, range_end) = etcd.all_in("");
    let mut request = pb::RangeRequest { key, range_end, limit: 16, revision: 0 };
    let mut leader = None;
    loop {
        // A record may have a hundred bytes or a million, and each page must come in time.
        let page = match etcd.range(request.clone()).await {
            Err(EtcdError::Unavailable(_)) if request.limit > 1 => {
                request.limit = (request.limit / 16).max(1);
                continue;
            }
            page => page?,
        };
        if request.revision == 0 {
            request.revision = page.header.unwrap_or_default().revision;
            index.clear()?;
        }
        let bytes: usize = page.kvs.iter().map(|kv| kv.value.len()).sum();
        let next_limit = if bytes < 1 << 20 { request.limit * 2 } else { request.limit / 2 };
        request.limit = next_limit.clamp(1, MAX_KEYS_IN_PAGE);
        request.key = page.kvs.last().map(|last| format!("{}\0", last.key)).unwrap_or_default();
        if let Some(kv) = page.kvs.iter().find(|kv| kv.key == etcd.key(LEADER_KEY)) {
            leader = Some(kv.value.clone());
        }
        let entries: Vec<Entry> =
            page.kvs.into_iter().filter_map(|kv| entry(etcd, kv, false)).collect();
        let checkpoint = Checkpoint { revision: request.revision, leader: leader.clone() };
        index.write(&entries, (!page.more).then_some(&checkpoint))?;
        if !page.more {
            return Ok(request.revision);
        }
    }
}

fn entry(etcd: &Etcd, kv: pb::KeyValue, is_deleted: bool) -> Option<Entry> {
    let key = kv.key.strip_prefix(&etcd.config.prefix)?.parse().ok()?;
    Some((key, (!is_deleted).then_some(kv.value)))
}

impl Mirror<'_> {
    /// Applies the next changes from etcd. Returns true if the leader's key was deleted.
    async fn apply_next(&mut self) -> Result<bool, EtcdError> {
        let broken = |status| EtcdError::Unavailable(transport::describe(&status).into());
        let events = match self.changes.message().await.map_err(broken)? {
            Some(response) if !response.canceled => response.events,
            Some(response) if is_denial(&response.cancel_reason) => {
                return Err(self.etcd.denied(&response.cancel_reason));
            }
            _ => return Err(EtcdError::NoSuchRevision),
        };
        let leader = self.etcd.key(LEADER_KEY);
        let mut entries = Vec::new();
        let mut is_free = false;
        let mut checkpoint = None;
        for (kv, is_deleted) in
            events.into_iter().filter_map(|event| Some((event.kv?, event.r#type == 1)))
        {
            is_free |= is_deleted && kv.key == leader;
            self.revision = kv.mod_revision;
            if !is_deleted && kv.key == leader {
                checkpoint =
                    Some(Checkpoint { revision: kv.mod_revision, leader: Some(kv.value.clone()) });
            }
            entries.extend(entry(self.etcd, kv, is_deleted));
        }
        self.index.write(&entries, checkpoint.as_ref())?;
        Ok(is_free)
    }

    async fn follow_until(&mut self, deadline: Instant) -> Result<(), EtcdError> {
        while Instant::now() < deadline
            && let Ok(is_free) = timeout_at(deadline, self.apply_next()).await
            && !is_free?
        {}
        Ok(())
    }

    async fn catch_up(&mut self, revision: i64) -> Result<(), EtcdError> {
        while self.revision < revision {
            let applied = timeout(self.etcd.call_timeout(), self.apply_next()).await;
            applied
                .map_err(|_| EtcdError::Unavailable("its changes have stopped coming".into()))??;
        }
        Ok(())
    }

    async fn take_over(&mut self, leadership: &mut Leadership) -> Result<(), EtcdError> {
        let has_format = check_format(self.etcd).await?;
        let head = Key::Head.to_string();
        if !has_format {
            tracing::info!("etcd has no cluster under {}; beginning one", self.etcd.config.prefix);
            let fresh = [
                (FORMAT_KEY.to_owned(), FORMAT.to_string()),
                (head, serde_json::to_string(&Head::new())?),
            ];
            leadership
                .write(fresh.into_iter().map(|(key, value)| (key, Some(value))).collect())
                .await?;
        } else if self.etcd.get(&head, 0).await?.is_none() {
            let why = "a move to this etcd was cut short\n  help: run `berth migrate` again";
            return Err(EtcdError::Refused(why.into()));
        }
        leadership.recover_intent().await?;
        self.catch_up(leadership.checkpoint.revision).await
    }
}
