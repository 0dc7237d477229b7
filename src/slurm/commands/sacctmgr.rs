//! `sacctmgr`: tools ask it which accounts a user may name. Berth takes any account
//! or QOS as a label, so those lists are empty, which tools take to mean that there is no check.

use anyhow::{Context, Result, ensure};

use crate::slurm::{
    getopt,
    output::table::{Column, Table},
    values::CLUSTER,
};

const OPTIONS: &str = "noheader,n parsable,p parsable2,P";
const FIELDS: [Column; 8] = [
    ("Account", 10),
    ("Cluster", 10),
    ("DefaultAccount", 10),
    ("DefaultQOS", 9),
    ("Name", 10),
    ("Partition", 10),
    ("QOS", 20),
    ("User", 10),
];
/// Each with its default format.
const ENTITIES: [(&str, &str); 5] = [
    ("accounts", "Account"),
    ("associations", "Cluster,Account,User,Partition,QOS"),
    ("clusters", "Cluster"),
    ("qos", "Name"),
    ("users", "User,DefaultAccount"),
];
const ONLY_LISTS: &str = "Berth's sacctmgr only lists users, accounts, associations, QOS and clusters\n  \
    help: limits and members are in the queue file; see `berth queues`";

pub fn sacctmgr(words: &[String]) -> Result<u8> {
    let (options, words) = getopt::anywhere(&[OPTIONS, "associations,s immediate,i"], words)?;
    let words: Vec<String> = words.iter().map(|word| word.to_ascii_lowercase()).collect();
    let [verb, entity, rest @ ..] = &words[..] else { anyhow::bail!(ONLY_LISTS) };
    ensure!(["list", "show"].contains(&&**verb), ONLY_LISTS);
    let (entity, default) =
        ENTITIES.iter().find(|(name, _)| name.starts_with(entity)).context(ONLY_LISTS)?;
    let format = rest.iter().find_map(|word| word.strip_prefix("format="));
    let table = Table::new(format.unwrap_or(default), &FIELDS, &options)?;
    table.print_header()?;
    if *entity == "clusters" {
        table.print_row(|name| if name == "Cluster" { CLUSTER } else { "" }.to_owned())?;
    }
    Ok(0)
}
