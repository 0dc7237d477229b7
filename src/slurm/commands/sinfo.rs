//! `sinfo`: lists partitions and nodes.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::{
    cli::{client::MasterFlag, output::print::print_line},
    model::DEFAULT_QUEUE,
    rpc::pb,
    slurm::{
        getopt::{self, Options},
        hostlist,
        job_row::partition,
        node::{self, Node},
        output::{
            format::{Fields, Format},
            record::or_null,
            times::{date_line, duration},
        },
        values,
    },
};

const OPTIONS: &str = "all,a clusters,M= exact,e format,o= Format,O= list-reasons,R local long,l \
    noconvert noheader,h Node,N nodes,n= partition,p= states,t= summarize,s";
const FIELDS: Fields = Fields(
    "Partition,P,PARTITION PartitionName,R,PARTITION Available,a,AVAIL Time,l,TIMELIMIT \
    Nodes,D,NODES StateCompact,t,STATE StateLong,T,STATE NodeList,N,NODELIST NodeHost,n,HOSTNAMES \
    NodeAddr,o,NODE_ADDR CPUs,c,CPUS Memory,m,MEMORY AllocMem,,ALLOCMEM Gres,G,GRES \
    GresUsed,,GRES_USED CPUsState,C,CPUS(A/I/O/T) NodeAIOT,F,NODES(A/I/O/T) NodeAI,A,NODES(A/I) \
    Features,f,AVAIL_FEATURES features_act,b,ACTIVE_FEATURES Reason,E,REASON Size,s,JOB_SIZE \
    Root,r,ROOT OverSubscribe,h,OVERSUBSCRIBE Groups,g,GROUPS SocketCoreThread,z,S:C:T \
    Disk,d,TMP_DISK Weight,w,WEIGHT FreeMem,e,FREE_MEM CPUsLoad,O,CPU_LOAD User,u,USER \
    TimeStamp,H,TIMESTAMP",
);
/// The fields that count or list a line's nodes. Nodes that agree in the others share a line.
const OF_GROUP: [&str; 5] = ["Nodes", "NodeList", "CPUsState", "NodeAIOT", "NodeAI"];
const STATES: [&str; 7] = ["idle", "mixed", "allocated", "down", "drain", "drained", "draining"];

/// A partition, and some of its nodes.
type Line<'a> = (&'a pb::Queue, Vec<&'a Node>);

pub async fn run(words: &[String]) -> Result<u8> {
    let (options, operands) = getopt::anywhere(&[OPTIONS], words)?;
    let options = options.or_from_environment("SINFO_PARTITION=partition SINFO_FORMAT=format");
    ensure!(operands.is_empty(), "Unknown arguments: {}", operands.join(" "));
    options.last("clusters").map(values::clusters).transpose()?;
    let mut client = MasterFlag::from_environment()?.connect().await?;
    let mut queues = node::partitions(&mut client).await?;
    if let Some(list) = options.last("partition") {
        queues.retain(|queue| list.split(',').any(|name| name == partition(&queue.name)));
    }
    let mut nodes = node::nodes(&mut client).await?;
    filter(&mut nodes, &options)?;

    let format = format(&options, &queues, &nodes)?;
    if !options.has("noheader") {
        if options.has("long") {
            print_line(date_line())?;
        }
        print_line(format.header())?;
    }
    for (queue, nodes) in lines(&queues, &nodes, &format, &options) {
        print_line(format.line(|name| value(queue, &nodes, name)))?;
    }
    Ok(0)
}

fn filter(nodes: &mut Vec<Node>, options: &Options) -> Result<()> {
    if let Some(named) = options.last("nodes").map(hostlist::expand).transpose()? {
        nodes.retain(|node| named.contains(&node.agent.name));
    }
    if let Some(list) =
        options.last("states").map(str::to_ascii_lowercase).filter(|list| list != "all")
    {
        for name in list.split(',') {
            let is_known = STATES.iter().any(|state| state.starts_with(name));
            ensure!(
                is_known,
                "Berth's nodes have the states {}, and not {name}",
                STATES.join(", ")
            );
        }
        let is_listed = |state: &str| list.split(',').any(|name| state.starts_with(name));
        nodes.retain(|node| is_listed(node.state().1) || is_listed(node.base_state().1));
    }
    nodes.retain(|node| !options.has("list-reasons") || node.reason().is_some());
    Ok(())
}

fn format(options: &Options, queues: &[pb::Queue], nodes: &[Node]) -> Result<Format> {
    if let Some(names) = options.last("Format") {
        return Format::by_names(names, FIELDS);
    }
    let p = queues.iter().map(|queue| partition(&queue.name).len() + 1).fold(9, usize::max);
    let n = nodes.iter().map(|node| node.agent.name.len()).fold(9, usize::max);
    let default = match (options.has("Node"), options.has("long")) {
        _ if options.has("list-reasons") => "%20E %9u %19H %N".to_owned(),
        _ if options.has("summarize") => format!("%{p}P %.5a %.10l %.16F %N"),
        (true, true) => format!("%{n}N %.6D %.{p}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
        (true, false) => format!("%{n}N %.6D %.{p}P %6t"),
        (false, true) => format!("%{p}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"),
        (false, false) => format!("%{p}P %.5a %.10l %.6D %.6t %N"),
    };
    Format::by_letters(options.last("format").unwrap_or(&default), FIELDS)
}

fn lines<'a>(
    queues: &'a [pb::Queue],
    nodes: &'a [Node],
    format: &Format,
    options: &Options,
) -> Vec<Line<'a>> {
    if options.has("Node") {
        let of_node = |node: &'a Node| queues.iter().map(move |queue| (queue, vec![node]));
        return nodes.iter().flat_map(of_node).collect();
    }
    let shows_partitions = format.names().any(|name| name.starts_with("Partition"));
    let mut lines = Vec::new();
    for queue in queues.iter().take(if shows_partitions { usize::MAX } else { 1 }) {
        let mut groups: BTreeMap<Vec<String>, Vec<&Node>> = BTreeMap::new();
        for node in nodes {
            let own = format.names().filter(|name| !OF_GROUP.contains(name));
            groups
                .entry(own.map(|name| value(queue, &[node], name)).collect())
                .or_default()
                .push(node);
        }
        if groups.is_empty() && shows_partitions {
            lines.push((queue, Vec::new()));
        }
        lines.extend(groups.into_values().map(|nodes| (queue, nodes)));
    }
    lines
}

fn value(queue: &pb::Queue, nodes: &[&Node], field: &str) -> String {
    match field {
        "Partition" if queue.name == DEFAULT_QUEUE => format!("{}*", partition(&queue.name)),
        "Partition" | "PartitionName" => partition(&queue.name).to_owned(),
        "Available" => "up".to_owned(),
        "Time" => queue.max_time_ms.map_or("infinite".to_owned(), duration),
        "Size" => "1-infinite".to_owned(),
        "Root" => "no".to_owned(),
        "OverSubscribe" => "NO".to_owned(),
        "Groups" => "all".to_owned(),
        "Nodes" => nodes.len().to_string(),
        "NodeList" => hostlist::compress(
            &nodes.iter().map(|node| node.agent.name.clone()).collect::<Vec<_>>(),
        ),
        "CPUsState" => by_use(nodes, |node| (node.used().cpus, node.has().cpus)).join("/"),
        "NodeAIOT" => by_use(nodes, |node| (u64::from(node.agent.live_tasks > 0), 1)).join("/"),
        "NodeAI" => by_use(nodes, |node| (u64::from(node.agent.live_tasks > 0), 1))[..2].join("/"),
        _ => nodes.first().map_or("n/a".to_owned(), |node| value_of_node(node, field)),
    }
}

/// How much is allocated, idle and out of service, and the sum. `amounts` gives what a node uses and has.
fn by_use(nodes: &[&Node], amounts: impl Fn(&Node) -> (u64, u64)) -> [String; 4] {
    let [mut allocated, mut idle, mut other] = [0; 3];
    for node in nodes {
        let (used, all) = amounts(node);
        allocated += used;
        *if node.takes_jobs() { &mut idle } else { &mut other } += all - used;
    }
    [allocated, idle, other, allocated + idle + other].map(|count| count.to_string())
}

fn value_of_node(node: &Node, field: &str) -> String {
    match field {
        "StateCompact" => node.state().0.to_owned(),
        "StateLong" => node.state().1.to_owned(),
        "NodeHost" | "NodeAddr" => node.agent.name.clone(),
        "CPUs" => node.has().cpus.to_string(),
        "SocketCoreThread" => format!("{}:1:1", node.has().cpus),
        "Memory" => node.has().mib.to_string(),
        "AllocMem" => node.used().mib.to_string(),
        "Gres" => or_null(node.gres(|_| true)),
        "GresUsed" => or_null(node.gres(|gpu| !gpu.tasks.is_empty())),
        "Features" | "features_act" => or_null(node.agent.features.join(",")),
        "Reason" => node.reason().unwrap_or("none").to_owned(),
        "Disk" => "0".to_owned(),
        "Weight" => "1".to_owned(),
        "User" | "TimeStamp" => "Unknown".to_owned(),
        _ => "N/A".to_owned(),
    }
}
