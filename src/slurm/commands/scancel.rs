//! `scancel`: kills or signals jobs.

use anyhow::{Result, ensure};

use crate::{
    cli::{
        attach::step,
        client::{Client, MasterFlag, answer},
        commands::signal,
        flags::job::values,
        output::print::say,
    },
    model::{JobId, Target},
    rpc::pb,
    slurm::{
        getopt,
        job_list::{self, FILTER_OPTIONS},
    },
};

const OPTIONS: &str = "batch,b clusters,M= full,f quiet,Q signal,s= verbose,v";
const OPTION_VARIABLES: &str = "SCANCEL_ACCOUNT=account SCANCEL_BATCH=batch SCANCEL_FULL=full \
    SCANCEL_NAME=name SCANCEL_PARTITION=partition SCANCEL_QOS=qos SCANCEL_STATE=states SCANCEL_USER=user";
const OWN_FILTER_OPTIONS: &str = "jobname=";

/// If one job cannot be reached, the others still are.
pub async fn run(words: &[String]) -> Result<u8> {
    let (options, operands) =
        getopt::anywhere(&[OPTIONS, FILTER_OPTIONS, OWN_FILTER_OPTIONS], words)?;
    let options = options.or_from_environment(OPTION_VARIABLES);
    let ids = job_list::ids(&operands.join(","))?;
    let mut filters = [FILTER_OPTIONS, OWN_FILTER_OPTIONS].into_iter().flat_map(getopt::specs);
    let has_filter = filters.any(|spec| options.has(spec.name));
    ensure!(has_filter || !ids.is_empty(), "No job identification provided");
    let signal = options.last("signal").map(values::signal).transpose()?;
    let signal = signal.map(|signal| signal as i32).filter(|&signal| signal != libc::SIGKILL);
    let (to_all, to_script) = (options.has("full"), options.has("batch"));

    let mut client = MasterFlag::from_environment()?.connect().await?;
    let mut rows = job_list::matching(&mut client, &ids, &options).await?;
    rows.retain(|row| row.job.ended_ms.is_none());
    if ids.is_empty() && !options.has("user") && !nix::unistd::getuid().is_root() {
        job_list::filter(&client, &mut rows, &getopt::Options(vec![("me", String::new())])).await?;
    }
    let mut has_failed = false;
    // Later jobs go first, or the end of one that they wait for would let them start.
    for row in rows.iter().rev() {
        let job = row.job.id;
        if options.has("verbose") {
            let action = if signal.is_some() { "Signalling" } else { "Terminating" };
            say(format_args!("scancel: {action} job {}", row.id()));
        }
        let result = match signal {
            Some(signal) => {
                let request = pb::SignalRequest { signal, to_all, to_steps: !to_all && !to_script };
                send(&client, job, request).await
            }
            None => answer(client.kill_job(pb::KillJobRequest { job, ..Default::default() }).await)
                .map(drop),
        };
        if let Err(error) = result {
            has_failed = true;
            say(format_args!("scancel: error: {error:#}"));
        }
    }
    Ok(has_failed.into())
}

async fn send(client: &Client, job: JobId, request: pb::SignalRequest) -> Result<()> {
    let target = Target { job, index: (!request.to_all && !request.to_steps).then_some(0) };
    let mut result = Ok(());
    for task in step::running_tasks(client, target).await? {
        result = result.and(signal::send(client.clone(), task.id, request).await);
    }
    result
}
