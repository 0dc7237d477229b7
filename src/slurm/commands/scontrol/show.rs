//! `scontrol show`. It prints those of Slurm's keys that Berth has a value for, in Slurm's order.

use anyhow::{Result, ensure};

use crate::{
    cli::{client::Client, master_revision, output::print::print_line},
    model::{CPUS, DEFAULT_GRACE, DEFAULT_QUEUE, GPUS, MEM, Time},
    rpc::pb,
    slurm::{
        array::MAX_ELEMENTS,
        hostlist,
        job_id::SlurmId,
        job_list::{self, ENDED_JOB_AGE_MS},
        job_row::{JobRow, partition},
        node::{self, Node},
        output::{
            record::{self, Tres, memory, or_null},
            times::{clock_time, limit, timestamp_or},
        },
        values::{CLUSTER, SLURM_VERSION},
    },
};

pub async fn jobs(mut client: Client, ids: Option<&str>, is_oneliner: bool) -> Result<()> {
    let rows = match ids {
        Some(ids) => job_list::named(&mut client, &job_list::ids(ids)?).await?,
        None => job_list::since(&mut client, Some(Time::now().0 - ENDED_JOB_AGE_MS)).await?,
    };
    if rows.is_empty() {
        ensure!(ids.is_none(), "Invalid job id specified");
        print_line("No jobs in the system")?;
    }
    let mut rows = job_list::merge_arrays(rows);
    // Slurm keeps no record of an element that was cancelled while it waited.
    if rows.len() > 1 {
        rows.retain(|row| {
            row.indexes.is_empty() || row.job.ended_ms.is_none() || row.start_ms().is_some()
        });
    }
    job_list::add_tasks(&client, &mut rows).await?;
    Ok(rows.iter().try_for_each(|row| record::print(&job_lines(row), is_oneliner))?)
}

fn job_lines(row: &JobRow) -> Vec<String> {
    let (job, placement) = (&row.job, row.placement());
    let time = |millis| timestamp_or(millis, "Unknown");
    let optional =
        |key: &str, value: String| if value.is_empty() { value } else { format!("{key}={value}") };
    let mut array = String::new();
    if let Some(indexes) = row.index_list() {
        array = format!(" ArrayJobId={} ArrayTaskId={indexes}", SlurmId::of(job).job);
        array.extend(row.throttle().map(|limit| format!(" ArrayTaskThrottle={limit}")));
    }
    let uid = nix::unistd::User::from_name(&job.user)
        .ok()
        .flatten()
        .map(|user| format!("({})", user.uid));
    let [input, output, error] = row.paths().unwrap_or_default();
    let gpus = row.per_node(GPUS);
    vec![
        format!("JobId={}{array} JobName={}", row.raw_id(), job.name),
        format!("UserId={}{}", job.user, uid.unwrap_or_default()),
        format!(
            "Priority={} Nice={} Account={} QOS={}",
            placement.priority,
            placement.priority.saturating_neg(),
            or_null(row.tag("account")),
            or_null(row.tag("qos"))
        ),
        format!(
            "JobState={} Reason={} Dependency={}",
            row.state(),
            row.reason(),
            or_null(row.dependency())
        ),
        format!("Restarts={} ExitCode={}", row.restarts(), row.exit_code()),
        format!(
            "RunTime={} TimeLimit={}",
            clock_time(row.run_time_ms()),
            limit(job.time_limit_ms, clock_time)
        ),
        format!("SubmitTime={}", time(Some(job.submitted_ms))),
        format!(
            "StartTime={} EndTime={}",
            time(row.start_or_estimate_ms()),
            time(job.ended_ms.or(job.deadline_ms))
        ),
        format!("Partition={}", partition(&job.queue)),
        format!(
            "ReqNodeList={} ExcNodeList={}",
            or_null(placement.on),
            or_null(hostlist::compress(&placement.exclude))
        ),
        format!("NodeList={}", row.node_list()),
        optional("BatchHost", row.nodes().into_iter().next().unwrap_or_default()),
        format!("NumNodes={} NumCPUs={}", job.task_count, row.total().cpus),
        format!("TRES={}", row.total().text()),
        format!("MinCPUsNode={} MinMemoryNode={}", row.per_node(CPUS), memory(row.per_node(MEM))),
        format!("Features={}", or_null(placement.features.join("&"))),
        format!("Command={}", or_null(row.command())),
        optional("WorkDir", row.workdir()),
        optional("Comment", row.tag("comment")),
        optional("Reservation", placement.reservation),
        optional("WCKey", row.tag("wckey")),
        optional("StdErr", error),
        optional("StdIn", input),
        optional("StdOut", output),
        if gpus == 0 { String::new() } else { format!("TresPerNode=gres:gpu:{gpus}") },
    ]
}

pub async fn nodes(mut client: Client, names: Option<&str>, is_oneliner: bool) -> Result<()> {
    let queues = node::partitions(&mut client).await?;
    let partitions: Vec<&str> = queues.iter().map(|queue| partition(&queue.name)).collect();
    let mut nodes = node::nodes(&mut client).await?;
    if let Some(names) = names.map(hostlist::expand).transpose()? {
        nodes.retain(|node| names.contains(&node.agent.name));
        for name in &names {
            ensure!(nodes.iter().any(|node| node.agent.name == *name), "Node {name} not found");
        }
    }
    Ok(nodes
        .iter()
        .try_for_each(|node| record::print(&node_lines(node, &partitions), is_oneliner))?)
}

fn node_lines(node: &Node, partitions: &[&str]) -> Vec<String> {
    let (name, has, used) = (&node.agent.name, node.has(), node.used());
    let features = or_null(node.agent.features.join(","));
    let state = node.base_state().1.to_ascii_uppercase().replace('*', "+NOT_RESPONDING");
    let mut allocated = used.parts();
    allocated.retain(|part| !part.starts_with("billing"));
    vec![
        format!("NodeName={name} CoresPerSocket=1"),
        format!("CPUAlloc={} CPUEfctv={cpus} CPUTot={cpus}", used.cpus, cpus = has.cpus),
        format!("AvailableFeatures={features}"),
        format!("ActiveFeatures={features}"),
        format!("Gres={}", or_null(node.gres(|_| true))),
        format!("NodeAddr={name} NodeHostName={name}"),
        format!("RealMemory={} AllocMem={} Sockets={}", has.mib, used.mib, has.cpus),
        format!("State={state}{} ThreadsPerCore=1", if node.is_draining() { "+DRAIN" } else { "" }),
        format!("Partitions={}", partitions.join(",")),
        format!("CfgTRES={}", has.text()),
        format!("AllocTRES={}", allocated.join(",")),
        node.reason().map(|reason| format!("Reason={reason}")).unwrap_or_default(),
    ]
}

pub async fn partitions(mut client: Client, name: Option<&str>, is_oneliner: bool) -> Result<()> {
    let mut queues = node::partitions(&mut client).await?;
    if let Some(name) = name {
        queues.retain(|queue| partition(&queue.name) == name);
        ensure!(!queues.is_empty(), "Partition {name} not found");
    }
    let nodes = node::nodes(&mut client).await?;
    Ok(queues
        .iter()
        .try_for_each(|queue| record::print(&partition_lines(queue, &nodes), is_oneliner))?)
}

fn partition_lines(queue: &pb::Queue, nodes: &[Node]) -> Vec<String> {
    let names: Vec<String> = nodes.iter().map(|node| node.agent.name.clone()).collect();
    let sum = |amount: fn(Tres) -> u64| nodes.iter().map(|node| amount(node.has())).sum();
    let all = Tres {
        cpus: sum(|t| t.cpus),
        mib: sum(|t| t.mib),
        nodes: sum(|_| 1),
        gpus: sum(|t| t.gpus),
    };
    vec![
        format!("PartitionName={}", partition(&queue.name)),
        format!(
            "AllocNodes=ALL Default={}",
            if queue.name == DEFAULT_QUEUE { "YES" } else { "NO" }
        ),
        format!("MaxNodes=UNLIMITED MaxTime={} MinNodes=0", limit(queue.max_time_ms, clock_time)),
        format!("Nodes={}", or_null(hostlist::compress(&names))),
        format!("State=UP TotalCPUs={} TotalNodes={}", all.cpus, all.nodes),
        format!("TRES={}", all.text()),
    ]
}

/// The settings of Slurm's that say how Berth behaves.
pub async fn config(client: Client) -> Result<()> {
    print_line(format_args!(
        "Configuration data as of {}",
        timestamp_or(Some(Time::now().0), "now")
    ))?;
    let settings = [
        ("ClusterName", CLUSTER.to_owned()),
        ("GresTypes", "gpu".to_owned()),
        ("JobRequeue", "1".to_owned()),
        ("KillWait", format!("{} sec", DEFAULT_GRACE.as_secs())),
        ("MaxArraySize", (MAX_ELEMENTS + 1).to_string()),
        ("MinJobAge", format!("{} sec", ENDED_JOB_AGE_MS / 1000)),
        ("MpiDefault", "none".to_owned()),
        ("SchedulerType", "sched/backfill".to_owned()),
        ("SelectType", "select/cons_tres".to_owned()),
        ("SLURM_VERSION", SLURM_VERSION.to_owned()),
    ];
    settings.iter().try_for_each(|(key, value)| print_line(format_args!("{key:23} = {value}")))?;
    print_line("")?;
    ping(client).await
}

pub async fn ping(client: Client) -> Result<()> {
    master_revision::require_current(&client, "Slurm's commands").await?;
    Ok(print_line(format_args!("Slurmctld(primary) at {CLUSTER} is UP"))?)
}
