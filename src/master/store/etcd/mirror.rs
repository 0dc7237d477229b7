//! A master that does not lead: it keeps its copy up to date, and takes the seat when that is free.

use tokio::time::{Instant, timeout, timeout_at};
use tonic::Streaming;

use super::{Etcd, EtcdError, FORMAT, FORMAT_KEY, LEADER_KEY, Leadership, Seat, pb};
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

const KEYS_IN_PAGE: i64 = 2000;

struct Mirror<'a> {
    etcd: &'a Etcd,
    index: &'a mut Store,
    revision: i64,
    changes: Streaming<pb::WatchResponse>,
}

/// Returns once this master leads and `index` is whole. Until then, `tell` hears who does.
pub async fn stand_by(
    etcd: &Etcd,
    index: &mut Store,
    address: Option<String>,
    mut tell: impl FnMut(&mut Store, Option<Seat>),
) -> Result<Leadership, EtcdError> {
    check_format(etcd).await?;
    let revision = match index.revision()? {
        Some(revision) if is_copy_of(etcd, index, revision).await? => revision,
        _ => copy_all(etcd, index).await?,
    };
    let mut mirror = Mirror { etcd, index, revision, changes: etcd.watch_after(revision).await? };
    loop {
        let request = pb::RangeRequest { key: etcd.key(LEADER_KEY), ..Default::default() };
        let seat = etcd.range(request).await?.kvs.pop();
        // Each write changes the seat, so this also shows whether the watch is alive.
        mirror.catch_up(seat.as_ref().map_or(0, |seat| seat.mod_revision)).await?;
        let seat: Option<Seat> = seat.map(|seat| serde_json::from_str(&seat.value)).transpose()?;
        let is_free = seat.is_none();
        tell(mirror.index, seat);
        if !is_free {
            mirror.follow_until(Instant::now() + etcd.patience()).await?;
        } else if let Some(mut leadership) = Leadership::campaign(etcd, address.clone()).await? {
            let taken = mirror.take_over(&mut leadership).await;
            if taken.is_err() {
                leadership.resignation().await;
            }
            return taken.map(|()| leadership);
        }
    }
}

/// Says whether a cluster is stored there, or part of one.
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

/// Not so if etcd has been compacted past it, restored from a backup, or replaced.
async fn is_copy_of(etcd: &Etcd, index: &mut Store, revision: i64) -> Result<bool, EtcdError> {
    match etcd.get(&Key::Head.to_string(), revision).await {
        Err(EtcdError::NoSuchRevision) => Ok(false),
        head => Ok(head?.is_some_and(|head| index.head_text().is_ok_and(|own| own == head))),
    }
}

async fn copy_all(etcd: &Etcd, index: &mut Store) -> Result<i64, EtcdError> {
    tracing::info!("copying the cluster from etcd");
    index.clear()?;
    let (key, range_end) = etcd.all_in("");
    let mut request = pb::RangeRequest { key, range_end, limit: KEYS_IN_PAGE, revision: 0 };
    loop {
        let page = etcd.range(request.clone()).await?;
        if request.revision == 0 {
            request.revision = page.header.unwrap_or_default().revision;
        }
        request.key = page.kvs.last().map(|last| format!("{}\0", last.key)).unwrap_or_default();
        let entries: Vec<Entry> =
            page.kvs.into_iter().filter_map(|kv| entry(etcd, kv, false)).collect();
        index.write(&entries, (!page.more).then_some(request.revision))?;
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
    /// Says whether the seat has been given up.
    async fn apply_next(&mut self) -> Result<bool, EtcdError> {
        let broken = |status| EtcdError::Unavailable(transport::describe(&status));
        let response =
            self.changes.message().await.map_err(broken)?.filter(|response| !response.canceled);
        let events = response.ok_or(EtcdError::NoSuchRevision)?.events;
        let (mut entries, mut is_free, seat) = (Vec::new(), false, self.etcd.key(LEADER_KEY));
        for (kv, is_deleted) in
            events.into_iter().filter_map(|event| Some((event.kv?, event.r#type == 1)))
        {
            is_free |= is_deleted && kv.key == seat;
            self.revision = kv.mod_revision;
            entries.extend(entry(self.etcd, kv, is_deleted));
        }
        self.index.write(&entries, Some(self.revision))?;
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
            let applied = timeout(self.etcd.patience(), self.apply_next()).await;
            applied
                .map_err(|_| EtcdError::Unavailable("its changes have stopped coming".into()))??;
        }
        Ok(())
    }

    async fn take_over(&mut self, leadership: &mut Leadership) -> Result<(), EtcdError> {
        let (has_format, head) = (check_format(self.etcd).await?, Key::Head.to_string());
        if !has_format {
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
        leadership.settle_intent().await?;
        self.catch_up(leadership.revision).await
    }
}
