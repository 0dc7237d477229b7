//! The job of `salloc`, or of an `srun` outside any job. Its command only waits for an exit code.

use anyhow::{Result, bail, ensure};
use tempfile::TempDir;

use super::{
    allocation::{Allocation, Granted},
    job_options::JobOptions,
    submission::Submission,
    variables::Variables,
};
use crate::{
    cli::{
        attach::{follow::ends, signals::Signals, tunnel::Tunnel},
        client::{Client, EventFeed, MasterFlag, answer, failure, persist},
        commands::{submit::submit, wait::until_end},
        output::print::say,
    },
    model::{CPUS, GPUS, JobId, Target, TaskId},
    rpc::{pb, tunnel::EXEC},
};

/// Either script may come first, so both make the pipe.
const HOLD: &str =
    "mkfifo /dev/shm/slurm-end 2>/dev/null; read code </dev/shm/slurm-end; exit $code";
const END: &str = "mkfifo /dev/shm/slurm-end 2>/dev/null; echo $0 >/dev/shm/slurm-end";

pub struct Interactive {
    client: Client,
    pub allocation: Allocation,
    /// Those that Slurm gives every process of the job.
    pub variables: Variables,
    _dir: TempDir,
}

impl Interactive {
    /// Waits until the job runs. A signal meanwhile kills it.
    pub async fn acquire(options: &JobOptions, default_name: &str) -> Result<Self> {
        let mut client = MasterFlag::from_environment()?.connect().await?;
        let command = ["/bin/sh", "-c", HOLD].map(Into::into).into();
        let Submission { mut spec, mut variables, batch } =
            Submission::of(&mut client, options, default_name, command).await?;
        spec.requeue = false;
        let dir = tempfile::Builder::new().prefix("berth-slurm-").tempdir()?;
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
            kill(&mut client, id).await?;
        }
        let allocation = allocation?;
        variables.0.extend(allocation.variables()?.0);
        Ok(Self { client, allocation, variables, _dir: dir })
    }

    /// Ends the job, with `result` as its exit code, and returns that.
    pub async fn release(mut self, result: Result<u8>) -> Result<u8> {
        let job = self.allocation.job;
        let code = result.as_ref().map_or(1, |&code| code).to_string();
        let command = ["/bin/sh", "-c", END, &code].map(Vec::from).into();
        let start = Some(pb::ExecStart { command, ..Default::default() });
        let tunnel = Tunnel::to_running_task(self.client.clone(), TaskId { job, index: 0 }, EXEC);
        let end = async {
            let input = pb::ExecInput { start, last: true, ..Default::default() };
            // The executor kills a command whose caller has closed its side of the call.
            let call = tunnel.call_streaming::<_, pb::ExecOutput>(input, tokio_stream::pending());
            let mut outputs = call.await.map_err(failure)?;
            while let Some(output) = outputs.message().await.map_err(failure)? {
                ensure!(output.end.is_none_or(|end| end.error.is_empty()), "it has not run");
            }
            anyhow::Ok(())
        };
        if end.await.is_err() {
            kill(&mut self.client, job).await?;
        }
        until_end(self.client, Target { job, index: None }).await?;
        result
    }
}

async fn kill(client: &mut Client, job: JobId) -> Result<()> {
    answer(client.kill_job(pb::KillJobRequest { job, ..Default::default() }).await).map(drop)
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
