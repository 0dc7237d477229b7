//! `scontrol`: lists of nodes, and changes to jobs.

use anyhow::{Context, Result, bail, ensure};

use crate::{
    cli::{
        client::{MasterFlag, answer},
        output::print::print_line,
    },
    model::printable,
    rpc::pb,
    slurm::{hostlist, job_id::SlurmId, job_list},
};

pub async fn run(words: &[String]) -> Result<u8> {
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    match words[..] {
        ["show", "hostname" | "hostnames", ref list @ ..] if list.len() <= 1 => {
            let own = std::env::var("SLURM_JOB_NODELIST").ok();
            let list = list.first().copied().or(own.as_deref()).context("host list is empty")?;
            hostlist::expand(list)?.iter().try_for_each(|host| print_line(printable(host)))?;
        }
        ["show", "hostlist", list] => {
            print_line(printable(&hostlist::compress(&hostlist::expand(list)?)))?
        }
        [verb @ ("hold" | "uhold" | "release" | "requeue"), ref lists @ ..]
            if !lists.is_empty() =>
        {
            change(verb, &SlurmId::list(&lists.join(","))?).await?;
        }
        _ => bail!(
            "Berth's scontrol has `show hostnames`, `show hostlist`, `hold`, `release` and `requeue`"
        ),
    }
    Ok(0)
}

async fn change(verb: &str, ids: &[SlurmId]) -> Result<()> {
    let mut client = MasterFlag::from_environment()?.connect().await?;
    let jobs = job_list::matching(&mut client, ids, &[]).await?;
    ensure!(!ids.is_empty() && !jobs.is_empty(), "Invalid job id specified");
    for job in jobs.iter().map(|job| job.id) {
        if verb == "requeue" {
            answer(client.requeue_job(pb::RequeueJobRequest { job, index: None }).await)?;
        } else {
            answer(client.hold_job(pb::HoldJobRequest { job, release: verb == "release" }).await)?;
        }
    }
    Ok(())
}
