//! `sshare`: each user's standing in fair share. Berth has no accounts, so that column is empty, and
//! a standing is in a partition.

use anyhow::{Result, ensure};

use crate::{
    cli::{
        client::{MasterFlag, collect},
        master_revision,
    },
    rpc::pb,
    slurm::{
        getopt,
        job_row::partition,
        output::table::{Column, Table},
        values::CLUSTER,
    },
};

const OPTIONS: &str = "noheader,n parsable,p parsable2,P all,a format,o= users,u= Users,U";
const FIELDS: [Column; 9] = [
    ("Account", -20),
    ("Cluster", 10),
    ("User", 10),
    ("Partition", 12),
    ("RawShares", 10),
    ("NormShares", 11),
    ("RawUsage", 11),
    ("EffectvUsage", 13),
    ("FairShare", 10),
];
const DEFAULT_FORMAT: &str =
    "Account,User,Partition,RawShares,NormShares,RawUsage,EffectvUsage,FairShare";

pub async fn run(words: &[String]) -> Result<u8> {
    let (options, operands) = getopt::anywhere(&[OPTIONS], words)?;
    ensure!(operands.is_empty(), "Unknown arguments: {}", operands.join(" "));
    let table = Table::new(options.last("format").unwrap_or(DEFAULT_FORMAT), &FIELDS, &options)?;
    table.print_header()?;
    // A tool that asks only for accounts takes an empty list to mean that any will do.
    if table.columns.iter().all(|(name, _)| *name == "Account") {
        return Ok(0);
    }
    let mut client = MasterFlag::from_environment()?.connect().await?;
    let caller = master_revision::require_current(&client, "sshare").await?;
    let users = options.last("users").unwrap_or(&caller);
    let all = collect(client.list_standings(pb::ListStandingsRequest {}).await).await?;
    for one in
        all.iter().filter(|one| options.has("all") || users.split(',').any(|user| user == one.user))
    {
        let peers = || all.iter().filter(|peer| peer.queue == one.queue);
        let part = |count: usize| format!("{:.6}", count as f64 / peers().count() as f64);
        table.print_row(|field| match field {
            "Cluster" => CLUSTER.to_owned(),
            "User" => one.user.clone(),
            "Partition" => partition(&one.queue).to_owned(),
            "RawShares" => 1.to_string(),
            "NormShares" => part(1),
            "RawUsage" => format!("{:.0}", one.gpu_hours * 3600.0),
            "EffectvUsage" => format!("{:.6}", one.share),
            "FairShare" => part(peers().filter(|peer| peer.share >= one.share).count()),
            _ => String::new(),
        })?;
    }
    Ok(0)
}
