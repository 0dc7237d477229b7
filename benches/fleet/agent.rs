//! Simulated agents, which speak the protocol but start no process. A task whose command is `sleep`
//! runs forever, and any other ends at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::{Instant, interval_at},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use uuid::Uuid;

use crate::pb::{
    self, TaskState, agent_message::Kind as ToMaster, agent_service_client::AgentServiceClient,
    master_message::Kind as FromMaster,
};

const GPUS: u32 = 8;
const RECONNECT_DELAY: Duration = Duration::from_millis(500);
/// The two intervals are the real agent's defaults.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

enum Progress {
    Registered(String),
    Sleeping,
}

/// Runs `count` agents. Prints a line each time all have registered, and when all their GPUs are
/// in use. The harness waits for those lines.
pub async fn simulate(socket: &str, count: usize) -> Result<()> {
    let (progress, mut events) = unbounded_channel();
    for number in 0..count {
        let mut agent = Agent::new(number, progress.clone());
        let socket = socket.to_owned();
        tokio::spawn(async move {
            loop {
                agent.session(&socket).await.ok();
                tokio::time::sleep(RECONNECT_DELAY).await;
            }
        });
    }
    let mut registered = BTreeSet::new();
    let mut sleeping = 0;
    while let Some(event) = events.recv().await {
        match event {
            Progress::Registered(name) => _ = registered.insert(name),
            Progress::Sleeping => sleeping += 1,
        }
        if registered.len() == count {
            registered.clear();
            println!("all registered");
        } else if sleeping == count * GPUS as usize {
            sleeping = 0;
            println!("all running");
        }
    }
    Ok(())
}

struct Agent {
    register: pb::Register,
    free_gpus: Vec<String>,
    /// Each attempt is kept until its last update is acknowledged.
    attempts: BTreeMap<String, (pb::AttemptReport, Vec<pb::Update>)>,
    progress: UnboundedSender<Progress>,
}

impl Agent {
    fn new(number: usize, progress: UnboundedSender<Progress>) -> Self {
        let scalar = |(name, amount): (&str, u64)| pb::Resource {
            name: name.to_owned(),
            thousandths: amount * 1000,
            ..Default::default()
        };
        let gpu = |index: u32| pb::Gpu {
            uuid: format!("GPU-{}", Uuid::new_v4()),
            index,
            minor: index,
            simulated: true,
            ..Default::default()
        };
        let register = pb::Register {
            name: format!("node{number}"),
            agent_id: Uuid::new_v4().to_string(),
            boot_id: Uuid::new_v4().to_string(),
            resources: [("cpus", 64), ("mem", 1 << 19), ("gpus", GPUS.into())].map(scalar).into(),
            gpus: (0..GPUS).map(gpu).collect(),
            ..Default::default()
        };
        let free_gpus = register.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        Self { register, free_gpus, attempts: BTreeMap::new(), progress }
    }

    async fn session(&mut self, socket: &str) -> Result<()> {
        let mut master = AgentServiceClient::new(crate::connect(socket).await?);
        let (outbox, messages) = unbounded_channel();
        let send = |kind: ToMaster| {
            outbox.send(pb::AgentMessage { kind: Some(kind) }).ok().context("the session has ended")
        };
        let attempts = self.attempts.values().map(|(report, _)| report.clone()).collect();
        send(ToMaster::Register(pb::Register { attempts, ..self.register.clone() }))?;
        let mut inbox = master.session(UnboundedReceiverStream::new(messages)).await?.into_inner();
        // A random first tick spreads the agents' messages over time, as in a real cluster.
        let every = |period: Duration| {
            interval_at(Instant::now() + period.mul_f64(fastrand::f64()), period)
        };
        let mut heartbeats = every(HEARTBEAT_INTERVAL);
        let mut sampling = every(SAMPLE_INTERVAL);
        loop {
            let answers = tokio::select! {
                _ = heartbeats.tick() => vec![ToMaster::Heartbeat(pb::Heartbeat {})],
                _ = sampling.tick() => vec![ToMaster::Samples(self.samples())],
                message = inbox.message() => match message?.and_then(|message| message.kind) {
                    Some(order) => self.on_order(order).into_iter().map(ToMaster::Update).collect(),
                    None => return Ok(()),
                },
            };
            for answer in answers {
                send(answer)?;
            }
        }
    }

    fn samples(&self) -> pb::Samples {
        let gpu = pb::GpuSample { utilization: Some(50), ..Default::default() };
        pb::Samples {
            gpus: self.register.gpus.iter().map(|own| (own.uuid.clone(), gpu.clone())).collect(),
            attempts: self.attempts.keys().map(|id| (id.clone(), Default::default())).collect(),
            is_interim: false,
        }
    }

    fn on_order(&mut self, order: FromMaster) -> Vec<pb::Update> {
        match order {
            FromMaster::Registered(registered) => {
                self.register.cluster_id = registered.cluster_id;
                self.progress.send(Progress::Registered(self.register.name.clone())).ok();
                self.attempts.values().flat_map(|(_, updates)| updates.clone()).collect()
            }
            FromMaster::Launch(launch) => self.launch(*launch),
            FromMaster::Acknowledge(pb::Acknowledge { attempt_id, uuid }) => {
                let last = self.attempts.get(&attempt_id).and_then(|(_, updates)| updates.last());
                if last.is_some_and(|last| last.ended && last.uuid == uuid) {
                    self.attempts.remove(&attempt_id);
                }
                Vec::new()
            }
            FromMaster::Refused(refused) => {
                eprintln!("{} is refused: {}", self.register.name, refused.message);
                Vec::new()
            }
            _ => Vec::new(),
        }
    }

    fn launch(&mut self, launch: pb::Launch) -> Vec<pb::Update> {
        let spec = launch.spec.unwrap_or_default();
        let ends = spec.command != [b"sleep"];
        let gpu = if ends { self.free_gpus.last().cloned() } else { self.free_gpus.pop() };
        let gpus = Vec::from_iter(gpu);
        let states = [TaskState::TaskStarting, TaskState::TaskRunning, TaskState::TaskFinished];
        let update = |state: &TaskState| pb::Update {
            uuid: Uuid::new_v4().to_string(),
            attempt_id: launch.attempt_id.clone(),
            state: (*state).into(),
            ended: *state == TaskState::TaskFinished,
            exit_code: (*state == TaskState::TaskFinished).then_some(0),
            time_ms: jiff::Timestamp::now().as_millisecond(),
            gpus: gpus.clone(),
            ..Default::default()
        };
        let updates: Vec<pb::Update> = states[..2 + usize::from(ends)].iter().map(update).collect();
        if !ends {
            self.progress.send(Progress::Sleeping).ok();
        }
        let report = pb::AttemptReport {
            attempt_id: launch.attempt_id.clone(),
            ended: ends,
            task: launch.task,
            user: launch.user,
            queue: launch.queue,
            resources: spec.resources,
            share_group: None,
            ports: launch.ports,
            gpus,
        };
        self.attempts.insert(launch.attempt_id, (report, updates.clone()));
        updates
    }
}
