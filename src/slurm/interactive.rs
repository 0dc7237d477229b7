//! The job of `salloc`, or of an `srun` outside any job. Its command only waits for an exit code.

use anyhow::{Result, bail};
use tempfile::TempDir;

use super::{
    allocation::{Allocation, Granted},
    job_options::JobOptions,
    slots,
    submission::Submission,
    variables::Variables,
};
use crate::{
    cli::{
        attach::{
            follow::ends,
            signals::Signals,
            step::{self, Lease},
        },
        client::{Client, EventFeed, MasterFlag, persist},
        commands::{submit::submit, wait::until_end},
        output::print::say,
    },
    model::{CPUS, GPUS, JobId, Target},
    rpc::pb,
};

/// The job's command reads its exit code from a pipe, whose other end a lease holds open. If the lease
/// ends without a code, or has not come in ten minutes, the job fails. Either may make the pipe.
const HOLD: &str = "trap '' USR1 USR2; end=/dev/shm/slurm-end; mkfifo $end 2>/dev/null; \
    (sleep 600; [ -p $end ] && : >$end) & read code <$end; kill $!; exit ${code:-1}";
const LEASE: &str = "trap '' USR1 USR2 TERM INT HUP; end=/dev/shm/slurm-end; mkfifo $end 2>/dev/null; \
    exec >$end; rm -f $end; read code; echo $code";

pub struct Interactive {
    client: Client,
    pub allocation: Allocation,
    /// Those that Slurm gives every process of the job.
    pub variables: Variables,
    lease: Lease,
    _dir: TempDir,
}

impl Interactive {
    /// Waits until the job runs. A signal meanwhile kills it.
    pub async fn acquire(options: &JobOptions, default_name: &str) -> Result<Self> {
        let master = MasterFlag::from_environment()?;
        let mut client = master.connect().await?;
        let command = ["/bin/sh", "-c", HOLD].map(Into::into).into();
        let Submission { mut spec, mut variables, batch } =
            Submission::of(&mut client, options, default_name, command).await?;
        spec.requeue = false;
        let dir = slots::private_dir()?;
        let mut signals = Signals::new(true)?;
        let stored = submit(&client, spec).await?;
        let id = stored.job;
        if !stored.message.is_empty() && !options.has("quiet") {
            say(format_args!(
                "{}: job {id} queued and waiting for resources: {}",
                options.program(),
                stored.message
            ));
        }
        let granted = tokio::select! {
            granted = until_granted(&client, id) => granted,
            _ = signals.next() => Err(anyhow::anyhow!("Job allocation {id} has been revoked")),
        };
        let allocation = granted.and_then(|granted| Allocation::new(&batch, granted, dir.path()));
        if allocation.is_err() {
            kill(&client, id).await?;
        }
        let allocation = allocation?;
        variables.0.extend(allocation.variables()?.0);
        let first = Target { job: id, index: Some(0) };
        let task = step::running_tasks(&client, first).await?[0];
        let command = ["/bin/sh", "-c", LEASE].map(Vec::from).into();
        let start = pb::ExecStart { command, ..Default::default() };
        let lease = Lease::start(client.clone(), &master.address()?, task, start)?;
        Ok(Self { client, allocation, variables, lease, _dir: dir })
    }

    /// Ends the job, with `result` as its exit code, and returns that.
    pub async fn release(self, result: Result<u8>) -> Result<u8> {
        let Self { client, allocation: Allocation { job, .. }, lease, .. } = self;
        let code = result.as_ref().map_or(1, |&code| code);
        let end = async {
            if lease.finish(format!("{code}\n").into()).await.is_err() {
                kill(&client, job).await?;
            }
            until_end(client.clone(), Target { job, index: None }).await
        };
        let mut signals = Signals::new(true)?;
        tokio::select! {
            end = end => end.and(result),
            _ = signals.next() => result,
        }
    }
}

async fn kill(client: &Client, job: JobId) -> Result<()> {
    let request = pb::KillJobRequest { job, ..Default::default() };
    persist(client, |mut client: Client| async move { client.kill_job(request).await })
        .await
        .map(drop)
}

async fn until_granted(client: &Client, job: JobId) -> Result<Granted> {
    let mut events = EventFeed::of_job(client.clone(), job);
    loop {
        let event = events.next_of_job().await?;
        if ends(&event, Target { job, index: None }) {
            bail!("job {job} has ended before it could be used: {}", event.message);
        } else if let Some(pb::event::Change::Task(task)) = event.change
            && task.index == 0
            && task.state() == pb::TaskState::TaskRunning
        {
            break;
        }
    }
    let get = |mut client: Client| async move { client.get_job(pb::GetJobRequest { job }).await };
    let found = persist(client, get).await?;
    let resources = found.job.unwrap_or_default().resources;
    let each = |name: &str| (resources.get(name).copied().unwrap_or(0) / 1000) as u32;
    let nodes = found.tasks.into_iter().map(|task| task.agent).collect();
    Ok(Granted { job, nodes, cpus: each(CPUS), gpus: each(GPUS) })
}
