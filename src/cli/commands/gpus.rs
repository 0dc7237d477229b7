//! `berth gpus`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

use crate::{
    cli::{
        client::{Client, MasterFlag, answer, collect},
        master_revision,
        output::{
            json,
            print::{cell, headline, print_json, print_line, print_table, say},
        },
    },
    gpu,
    model::printable,
    rpc::{Backoff, pb},
};

const QUARANTINE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Ask no master: try to open each NVIDIA node from here, and say what the kernel answers
    #[arg(long)]
    probe: bool,
    /// Print an array of GPUs, or of nodes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Take a GPU out of service until it is resumed; its task is stopped and requeued
    Quarantine {
        uuid: String,
        /// Why, for everyone who looks at the GPU
        #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        reason: String,
    },
    /// Lift a GPU's quarantine
    Resume { uuid: String },
}

pub async fn run(args: Args) -> Result<u8> {
    if let Some(Action::Quarantine { uuid, reason }) = args.action {
        return quarantine(args.master.connect().await?, pb::QuarantineGpuRequest { uuid, reason })
            .await;
    } else if let Some(Action::Resume { uuid }) = args.action {
        let request = pb::ResumeGpuRequest { uuid: uuid.clone() };
        if !answer(args.master.connect().await?.resume_gpu(request).await)?.was_quarantined {
            say(format_args!("warning: {uuid} was not quarantined"));
        }
        return Ok(0);
    } else if args.probe {
        return probe(args.json);
    }
    let agents =
        collect(args.master.connect().await?.list_agents(pb::ListAgentsRequest::default()).await)
            .await?;
    for agent in &agents {
        print_warnings(agent);
    }
    let of_agent =
        |agent: pb::Agent| agent.gpus.into_iter().map(move |gpu| json::Gpu::new(&agent.name, gpu));
    let gpus: Vec<json::Gpu> = agents.into_iter().flat_map(of_agent).collect();
    let header = [
        "AGENT",
        "INDEX",
        "MINOR",
        "MODEL",
        "USE",
        "MEM (MiB)",
        "STATE",
        "TASK",
        "USER",
        "UUID",
        "MESSAGE",
    ];
    match args.json {
        true => print_json(&gpus)?,
        false => print_table(header, gpus.into_iter().map(row))?,
    }
    Ok(0)
}

/// Returns once the agent has stored the quarantine, which is when the master shows it.
async fn quarantine(mut client: Client, request: pb::QuarantineGpuRequest) -> Result<u8> {
    master_revision::require_current(&client, "quarantining a GPU").await?;
    let uuid = answer(client.quarantine_gpu(request).await)?.uuid;
    let is_done = |usage: &pb::GpuUse| {
        usage.state() == pb::GpuState::Quarantined
            && usage.gpu.as_ref().is_some_and(|gpu| gpu.uuid == uuid)
    };
    let deadline = Instant::now() + QUARANTINE_TIMEOUT;
    let mut backoff = Backoff::default();
    while Instant::now() < deadline {
        let agents = collect(client.list_agents(pb::ListAgentsRequest::default()).await).await?;
        if agents.iter().flat_map(|agent| &agent.gpus).any(is_done) {
            return Ok(0);
        }
        backoff.pause().await;
    }
    bail!(
        "its agent has not confirmed the quarantine\n  help: look at `berth agents`, and try again"
    )
}

/// Prints the messages of several lines, since the table shows only the first.
fn print_warnings(agent: &pb::Agent) {
    let warn = |problem: &str| say(format_args!("warning: on {}, {problem}", agent.name));
    // The agent's message lists its problems. A line that is indented continues the one before.
    for line in agent.message.lines() {
        if line.starts_with(' ') { say(line) } else { warn(line) }
    }
    let mut indexes_by_message: BTreeMap<&str, BTreeSet<u32>> = BTreeMap::new();
    for usage in &agent.gpus {
        let Some(pb::Gpu { index, uuid, .. }) = &usage.gpu else { continue };
        let fits_in_table = usage.message.lines().count() <= 1;
        let was_printed_above = agent.message.contains(&usage.message);
        if usage.state() == pb::GpuState::Quarantined {
            warn(&format!(
                "GPU {index} is quarantined\n  \
                 help: reset or repair it, and then run `berth gpus resume {uuid}`"
            ));
        } else if !fits_in_table && !was_printed_above {
            indexes_by_message.entry(&usage.message).or_default().insert(*index);
        }
    }
    for (message, indexes) in indexes_by_message {
        let indexes: Vec<String> = indexes.iter().map(u32::to_string).collect();
        warn(&format!("GPU {}: {message}", indexes.join(", ")));
    }
}

fn row(gpu: json::Gpu) -> [String; 11] {
    let used = gpu.memory_used_mib.map(|used| format!("{used}/")).unwrap_or_default();
    [
        gpu.agent,
        gpu.index.to_string(),
        gpu.minor.to_string(),
        gpu.mig_profile.map_or(gpu.model, |profile| format!("MIG {profile}")),
        cell(gpu.utilization.map(|percent| format!("{percent}%"))),
        cell(gpu.memory_mib.map(|all| format!("{used}{all}"))),
        gpu.state.to_owned(),
        gpu.tasks.join(","),
        cell(gpu.user),
        gpu.uuid,
        headline(gpu.message.as_deref()),
    ]
}

fn probe(json: bool) -> Result<u8> {
    let nodes = gpu::check_access(Path::new("/dev"))?;
    if json {
        print_json(&nodes)?;
        return Ok(0);
    } else if nodes.is_empty() {
        say("berth: /dev has no NVIDIA nodes");
    }
    let width = nodes.iter().map(|probe| probe.node.as_os_str().len()).max().unwrap_or(0);
    for gpu::NodeAccess { node, access, simulated, message } in nodes {
        let note = message.or(simulated.then(|| "simulated".to_owned()));
        let note = note.map(|note| format!("({note})")).unwrap_or_default();
        let line = format!("{:<width$}  {access:<7}  {note}", node.to_string_lossy());
        print_line(printable(line.trim_end()))?;
    }
    Ok(0)
}
