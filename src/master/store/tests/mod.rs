//! The stores' tests, and what they share.

mod both_stores;
mod etcd_faults;
mod etcd_server;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tempfile::TempDir;
use uuid::Uuid;

use self::etcd_server::Server;
use super::{database::CHECKPOINT, etcd::EtcdError, *};
use crate::{
    master::{
        certificate_authority::AuthorityRecord,
        cluster::{Account, AgentChange, Cluster, Revocation, Settings, Snapshot},
    },
    model::{
        AgentMessage, JobSpec, JobState, Now, OsText, PartialSpec, Target, TaskSpec, Time, User,
        ledger::Day,
    },
    rpc::pb,
};

/// A store, and the cluster whose changes it takes.
struct TestStore {
    store: Store,
    cluster: Cluster,
    server: Option<Server>,
    dir: TempDir,
}

fn restore(store: &mut Store) -> Cluster {
    let minute = Duration::from_secs(60);
    let settings = Settings {
        agent_timeout: minute,
        gang_patience: minute,
        queues: Arc::default(),
        has_peers: false,
        keep_environments: Duration::ZERO,
        idle_after: Duration::ZERO,
    };
    Cluster::restore(store.begin_epoch().unwrap(), settings, Now::default(), 1)
}

impl TestStore {
    fn new(server: Option<Server>) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("berth.db");
        let mut store =
            server.as_ref().map_or_else(|| Store::open(&path).unwrap(), |s| s.lead(&path).unwrap());
        Self { cluster: restore(&mut store), store, server, dir }
    }

    /// On etcd, the next master has no copy to begin with.
    fn restart(&mut self) {
        self.store = match &self.server {
            Some(server) => {
                server.depose();
                server.lead(&self.dir.path().join(Uuid::new_v4().to_string())).unwrap()
            }
            None => Store::open(self.store.path()).unwrap(),
        };
        self.cluster = restore(&mut self.store);
    }

    fn change<T>(&mut self, work: impl FnOnce(&mut Cluster) -> T) -> T {
        let result = work(&mut self.cluster);
        self.store.commit(&self.cluster.finish_batch().changes).unwrap();
        result
    }

    fn submit(&mut self, task_count: u32, variable: OsText) -> u64 {
        let task = TaskSpec { environment: vec![variable], ..Default::default() };
        let spec = JobSpec { task_count, ..JobSpec::new("ü\"\n".into(), task) };
        self.change(|cluster| {
            cluster.submit(User::root(), spec, Some(Uuid::from_u128(task_count.into())))
        })
    }

    fn kill_at(&mut self, job: u64, now: i64) {
        self.cluster.set_time(Now { wall: Time(now), ..Now::default() });
        self.change(|cluster| cluster.kill(Target { job, index: None }, None));
    }

    /// All that is stored but the head.
    fn contents(&mut self) -> BTreeMap<String, String> {
        let mut query = self.store.connection.prepare(rows::EXPORT).unwrap();
        let rows = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
        rows.map(Result::unwrap).filter(|(key, _): &(String, _)| key != CHECKPOINT).collect()
    }
}
