//! Reads the command line of `scontrol`. Its keywords are in any case, and may have `=` or a space.

use anyhow::{Context, Result, bail};

use super::{change, show};
use crate::{
    cli::{client::MasterFlag, output::print::print_line},
    model::{natural_order, printable},
    slurm::{getopt, hostlist, job_list, values},
};

const OPTIONS: &str = "all,a clusters,M= details,d local oneliner,o quiet,Q";
const COMMANDS: &str = "Berth's scontrol has `show job`, `show node`, `show partition`, `show config`, \
    `show hostnames`, `show hostlist`, `ping`, `update`, `hold`, `release`, `requeue`, `requeuehold` and `top`";

pub async fn run(words: &[String]) -> Result<u8> {
    let (options, words) = getopt::anywhere(&[OPTIONS], words)?;
    options.last("clusters").map(values::clusters).transpose()?;
    let (verb, rest) = words.split_first().context(COMMANDS)?;
    let connect = async || MasterFlag::from_environment()?.connect().await;
    match &*verb.to_ascii_lowercase() {
        "show" => {
            let (entity, name) = subject(rest).context(COMMANDS)?;
            let is_oneliner = options.has("oneliner");
            let is = |full: &str| entity.len() >= 3 && full.starts_with(&entity);
            match name {
                _ if is("hostnames") => print_hostnames(name)?,
                Some(list) if is("hostlist") => print_hostlist(list, false)?,
                Some(list) if is("hostlistsorted") => print_hostlist(list, true)?,
                _ if is("jobs") || is("jobid") => {
                    show::jobs(connect().await?, name, is_oneliner).await?
                }
                _ if is("nodes") || is("nodename") => {
                    show::nodes(connect().await?, name, is_oneliner).await?
                }
                _ if is("partitions") || is("partitionname") => {
                    show::partitions(connect().await?, name, is_oneliner).await?
                }
                None if is("configuration") => show::config(connect().await?).await?,
                _ => bail!(COMMANDS),
            }
        }
        "ping" => show::ping(connect().await?).await?,
        "update" => change::update(connect().await?, rest).await?,
        verb @ ("hold" | "uhold" | "release" | "requeue" | "requeuehold" | "top") => {
            let lists = rest.iter().map(|word| match word.split_once('=') {
                Some((key, ids)) if ["job", "jobid"].contains(&&*key.to_ascii_lowercase()) => ids,
                _ => word,
            });
            let ids = job_list::ids(&lists.collect::<Vec<_>>().join(","))?;
            change::act(connect().await?, verb, &ids).await?
        }
        _ => bail!(COMMANDS),
    }
    Ok(0)
}

/// Reads `KIND`, `KIND NAME` or `KIND=NAME`.
fn subject(words: &[String]) -> Option<(String, Option<&str>)> {
    let (kind, name) = match words {
        [only] => only.split_once('=').map_or((&**only, None), |(kind, name)| (kind, Some(name))),
        [kind, name] => (&**kind, Some(&**name)),
        _ => return None,
    };
    Some((kind.to_ascii_lowercase(), name))
}

fn print_hostnames(list: Option<&str>) -> Result<()> {
    let own = std::env::var("SLURM_JOB_NODELIST").ok();
    let hosts = hostlist::expand(list.or(own.as_deref()).context("host list is empty")?)?;
    Ok(hosts.iter().try_for_each(|host| print_line(printable(host)))?)
}

fn print_hostlist(list: &str, sorts: bool) -> Result<()> {
    let mut hosts = hostlist::expand(list)?;
    if sorts {
        hosts.sort_by_cached_key(|host| natural_order(host));
    }
    Ok(print_line(printable(&hostlist::compress(&hosts)))?)
}
