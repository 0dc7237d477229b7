//! `scancel`: kills or signals jobs.

use anyhow::{Result, ensure};

use crate::{
    cli::{
        attach::step,
        client::{MasterFlag, answer},
        commands::signal,
        flags::job::values,
        output::print::say,
    },
    model::Target,
    rpc::pb,
    slurm::{
        getopt,
        job_id::SlurmId,
        job_list::{self, FILTER_OPTIONS},
    },
};

const OPTIONS: &str = "batch,b full,f quiet,Q signal,s=";

/// If one job cannot be reached, the others still are.
pub async fn run(words: &[String]) -> Result<u8> {
    let specs: Vec<_> = [OPTIONS, FILTER_OPTIONS].into_iter().flat_map(getopt::specs).collect();
    let (options, operands) = getopt::anywhere(&specs, words)?;
    let given = |wanted: &str| options.iter().rfind(|(name, _)| *name == wanted).map(|(_, v)| v);
    let ids = SlurmId::list(&operands.join(","))?;
    let has_filter = getopt::specs(FILTER_OPTIONS).any(|spec| given(spec.name).is_some());
    ensure!(has_filter || !ids.is_empty(), "No job identification provided");
    let signal = given("signal").map(|name| values::signal(name)).transpose()?;
    let signal = signal.filter(|signal| *signal as i32 != libc::SIGKILL);
    let to_all = given("full").is_some();
    ensure!(
        signal.is_none() || to_all || given("batch").is_some(),
        "Berth cannot signal a job's steps alone\n  help: add --batch for its script, or --full"
    );

    let mut client = MasterFlag::from_environment()?.connect().await?;
    let mut jobs = job_list::matching(&mut client, &ids, &options).await?;
    jobs.retain(|job| job.ended_ms.is_none());
    let mut errors = Vec::new();
    // Later jobs go first, or the end of one that they wait for would let them start.
    for job in jobs.into_iter().rev() {
        let Some(signal) = signal else {
            let request = pb::KillJobRequest { job: job.id, ..Default::default() };
            errors.extend(answer(client.kill_job(request).await).err());
            continue;
        };
        let request = pb::SignalRequest { signal: signal as i32, to_all };
        let target = Target { job: job.id, index: (!to_all).then_some(0) };
        let tasks = step::running_tasks(&client, target).await;
        for task in tasks.map_err(|error| errors.push(error)).unwrap_or_default() {
            errors.extend(signal::send(client.clone(), task.id, request).await.err());
        }
    }
    errors.iter().for_each(|error| say(format_args!("scancel: error: {error:#}")));
    Ok(u8::from(!errors.is_empty()))
}
