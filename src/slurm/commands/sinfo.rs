//! `sinfo`: lists partitions and nodes. Every partition has every node.

use anyhow::{Result, ensure};

use crate::{
    cli::{
        client::{MasterFlag, collect},
        output::print::print_line,
    },
    model::{CPUS, DEFAULT_QUEUE, GPUS, MEM, Resources},
    rpc::pb::{self, AgentState},
    slurm::{format::Format, getopt, hostlist, job_list::partition},
};

const OPTIONS: &str = "all,a format,o= noheader,h Node,N nodes,n= partition,p=";
/// The fields that count or list a line's nodes. Nodes that agree in the others share a line.
const OF_GROUP: [char; 2] = ['D', 'N'];

pub async fn run(words: &[String]) -> Result<u8> {
    let (options, operands) = getopt::anywhere(&getopt::specs(OPTIONS).collect::<Vec<_>>(), words)?;
    ensure!(operands.is_empty(), "Unknown arguments: {}", operands.join(" "));
    let given = |wanted: &str| options.iter().rfind(|(name, _)| *name == wanted).map(|(_, v)| &**v);
    let mut client = MasterFlag::from_environment()?.connect().await?;
    let mut queues = collect(client.list_queues(pb::ListQueuesRequest {}).await).await?;
    let is_wanted =
        |name: &str| given("partition").is_none_or(|list| list.split(',').any(|p| p == name));
    queues.retain(|queue| queue.takes_jobs && is_wanted(partition(&queue.name)));
    let mut agents = collect(client.list_agents(pb::ListAgentsRequest::default()).await).await?;
    if let Some(named) = given("nodes").map(hostlist::expand).transpose()? {
        agents.retain(|agent| named.contains(&agent.name));
    }

    let partitions =
        queues.iter().map(|queue| partition(&queue.name).len() + 1).fold(9, usize::max);
    let names = agents.iter().map(|agent| agent.name.len()).fold(9, usize::max);
    let default = match given("Node") {
        Some(_) => format!("%{names}N %.6D %{partitions}P %6t"),
        None => format!("%{partitions}P %.5a %.10l %.6D %.6t %N"),
    };
    let format =
        Format::parse(given("format").unwrap_or(&default), |letter| title(letter).is_some())?;
    let mut lines: Vec<(String, &pb::Queue, &pb::Agent, Vec<String>)> = Vec::new();
    for (queue, agent) in
        queues.iter().flat_map(|queue| agents.iter().map(move |agent| (queue, agent)))
    {
        let own = |letter| {
            if OF_GROUP.contains(&letter) {
                String::new()
            } else {
                value(queue, agent, &[], letter)
            }
        };
        let key = format.line(own);
        match lines.iter_mut().filter(|_| given("Node").is_none()).find(|line| line.0 == key) {
            Some((.., nodes)) if nodes.contains(&agent.name) => {}
            Some((.., nodes)) => nodes.push(agent.name.clone()),
            None => lines.push((key, queue, agent, vec![agent.name.clone()])),
        }
    }
    if given("Node").is_some() {
        lines.sort_by_key(|(_, _, agent, _)| &agent.name);
    }
    if given("noheader").is_none() {
        print_line(format.line(|letter| title(letter).unwrap_or_default().to_owned()))?;
    }
    for (_, queue, agent, nodes) in lines {
        print_line(format.line(|letter| value(queue, agent, &nodes, letter)))?;
    }
    Ok(0)
}

fn title(letter: char) -> Option<&'static str> {
    Some(match letter {
        'P' | 'R' => "PARTITION",
        'a' => "AVAIL",
        'l' => "TIMELIMIT",
        'D' => "NODES",
        't' | 'T' => "STATE",
        'N' => "NODELIST",
        'n' => "HOSTNAMES",
        'c' => "CPUS",
        'm' => "MEMORY",
        'G' => "GRES",
        _ => return None,
    })
}

fn value(queue: &pb::Queue, agent: &pb::Agent, nodes: &[String], letter: char) -> String {
    let offer = Resources::try_from(&agent.resources[..]).unwrap_or_default().total();
    let has = |resource: &str| offer.get(resource).thousandths() / 1000;
    let is_full = agent.used.get(CPUS).is_some_and(|&used| used >= offer.get(CPUS).thousandths());
    let (short_state, state) = match (agent.state(), agent.live_tasks) {
        (AgentState::Unreachable, _) => ("down*", "down*"),
        (AgentState::Draining, 0) => ("drain", "drained"),
        (AgentState::Draining, _) => ("drng", "draining"),
        _ if agent.has_host_fault => ("down", "down"),
        (_, 0) => ("idle", "idle"),
        _ if is_full => ("alloc", "allocated"),
        _ => ("mix", "mixed"),
    };
    match letter {
        'P' if queue.name == DEFAULT_QUEUE => format!("{}*", partition(&queue.name)),
        'P' | 'R' => partition(&queue.name).to_owned(),
        'a' => "up".to_owned(),
        'l' => queue
            .max_time_ms
            .map_or("infinite".to_owned(), |ms| crate::slurm::job_list::duration(ms as i64)),
        'D' => nodes.len().to_string(),
        't' => short_state.to_owned(),
        'T' => state.to_owned(),
        'N' => hostlist::compress(nodes),
        'n' => agent.name.clone(),
        'c' => has(CPUS).to_string(),
        'm' => has(MEM).to_string(),
        _ if has(GPUS) == 0 => "(null)".to_owned(),
        _ => format!("gpu:{}", has(GPUS)),
    }
}
