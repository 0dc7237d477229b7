//! Makes the spec of a job from the options of `sbatch`, `salloc` or `srun`.

use std::{env, ffi::OsString, num::NonZeroU32};

use anyhow::{Context, Result};

use super::{
    allocation::Batch,
    job_list,
    job_options::JobOptions,
    job_row::{SINGLETON_PREFIX, partition},
    node,
    translation::{Cluster, Translation},
    values,
    variables::{self, PREFIX, Variables},
};
use crate::{
    cli::{
        client::{Client, collect},
        flags::job::spec_of_words,
        master_revision,
    },
    model::{JobId, JobSpec, Throttle, full_queue_name},
    rpc::pb,
};

pub struct Submission {
    /// Its environment lacks `variables`.
    pub spec: JobSpec,
    pub variables: Variables,
    pub batch: Batch,
}

impl Submission {
    pub async fn of(
        client: &mut Client,
        options: &JobOptions,
        default_name: &str,
        command: Vec<OsString>,
    ) -> Result<Self> {
        let name = options.text("job-name").unwrap_or(default_name);
        let cluster = describe_cluster(client, name, options).await?;
        let Translation { flags, mut variables, mut batch } =
            Translation::of(options, name, &cluster)?;
        let words = flags.iter().map(Into::into).chain(["--".into()]).chain(command);
        let mut spec = spec_of_words(words.collect())?;

        // Its dependencies miss the jobs that are submitted at the same moment.
        if options
            .value("dependency", values::dependencies)?
            .is_some_and(|wanted| wanted.is_singleton)
        {
            let name = format!("{SINGLETON_PREFIX}{:.200}", hex::encode(name));
            spec.placement.throttle = Some(Throttle { name, limit: NonZeroU32::MIN });
        }

        let environment = &mut spec.task.environment;
        environment.retain(|entry| !entry.0.starts_with(PREFIX.as_bytes()));
        variables::export(environment, options.text("export").unwrap_or("ALL"));
        for entry in environment.iter().map(|entry| String::from_utf8_lossy(&entry.0)) {
            if let Some((name, value)) = entry.split_once('=')
                && variables::of_gangs().any(|of_gang| of_gang == name)
            {
                batch.rendezvous.insert(name.to_owned(), value.to_owned());
            }
        }
        variables.set("SLURM_SUBMIT_DIR", env::current_dir()?.display());
        variables.set("SLURM_SUBMIT_HOST", nix::unistd::gethostname()?.display());
        variables.set("SLURM_JOB_PARTITION", partition(&spec.queue));
        Ok(Self { spec, variables, batch })
    }
}

async fn describe_cluster(
    client: &mut Client,
    name: &str,
    options: &JobOptions,
) -> Result<Cluster> {
    let user = master_revision::require_current(client, "Slurm's commands").await?;
    let nodes = node::nodes(client).await?;
    let queues = node::partitions(client).await?;
    let partition = options.value("partition", |list| {
        let is_known = |name: &str| {
            queues.iter().any(|queue| queue.name.eq_ignore_ascii_case(&full_queue_name(name)))
        };
        let first = list.split(',').find(|name| is_known(name));
        Ok(first.context("there is no such partition; see `sinfo`")?.to_owned())
    });
    // To Slurm this is no bad option, so it has another exit code.
    let partition = partition.map_err(|error| anyhow::anyhow!("{error:#}"))?;
    let wanted = options.value("dependency", values::dependencies)?.unwrap_or_default();
    let mut dependencies: Vec<(&str, JobId)> = Vec::new();
    for (flag, id) in wanted.jobs {
        let jobs = job_list::named(client, &[id]).await?;
        anyhow::ensure!(!jobs.is_empty(), "Job dependency problem: there is no job {id}");
        dependencies.extend(jobs.iter().map(|row| (flag, row.job.id)));
    }
    if wanted.is_singleton {
        let jobs =
            collect(client.list_jobs(pb::ListJobsRequest { user, ..Default::default() }).await)
                .await?;
        dependencies
            .extend(jobs.iter().filter(|job| job.name == name).map(|job| ("after-any", job.id)));
    }
    Ok(Cluster { nodes, partition, dependencies })
}
