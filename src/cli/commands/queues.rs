//! `berth queues`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{
    cli::{
        client::{Client, MasterFlag, answer, collect},
        master_revision,
        output::{
            json,
            print::{print_json, print_line, print_table, say},
        },
    },
    files,
    model::Resources,
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// List each user's standing in fair share; in a queue, the least share goes first
    #[arg(long)]
    users: bool,
    /// Print an array of queues, or of standings
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Read a queue file as a master would, and change nothing
    Check { file: PathBuf },
    /// Have the master read its queue file again
    Reload,
}

#[derive(Serialize)]
struct Standing {
    queue: String,
    user: String,
    used: Map<String, Value>,
    recent_gpu_hours: f64,
    recent_cpu_hours: f64,
    share: f64,
}

pub async fn run(args: Args) -> Result<u8> {
    if let Some(Action::Check { file }) = &args.action {
        return check(file, &args.master).await;
    }
    let mut client = args.master.connect().await?;
    let reloads = args.action.is_some();
    if reloads {
        master_revision::require_current(&client, "this; send it SIGHUP").await?;
        answer(client.reload_queues(pb::ReloadQueuesRequest {}).await)?;
    } else if args.users {
        return list_standings(client, args.json).await;
    }
    let queues = collect(client.list_queues(pb::ListQueuesRequest {}).await).await?;
    let queues: Vec<json::Queue> = queues.into_iter().map(Into::into).collect();
    for error in queues.iter().flat_map(|queue| &queue.reload_error) {
        say(format_args!(
            "warning: the last reload failed, so the earlier queues are in force: {error}"
        ));
    }
    queues.iter().flat_map(|queue| &queue.warnings).for_each(warn);
    let header = ["QUEUE", "WEIGHT", "GUARANTEED", "MAX", "USED", "PENDING"];
    match args.json {
        _ if reloads => {}
        true => print_json(&queues)?,
        false => print_table(header, queues.into_iter().map(row))?,
    }
    Ok(0)
}

fn warn(warning: &String) {
    say(format_args!("warning: {warning}"));
}

async fn check(file: &Path, master: &MasterFlag) -> Result<u8> {
    let queues = files::queues::load(file)?;
    let list_agents = async {
        collect(master.connect().await?.list_agents(pb::ListAgentsRequest::default()).await).await
    };
    let agents = list_agents.await.unwrap_or_else(|_| {
        say("berth: no master answers, so the file is not compared with the agents");
        Vec::new()
    });
    let offers: Vec<Resources> = agents
        .iter()
        .map(|agent| agent.resources.as_slice().try_into().unwrap_or_default())
        .collect();
    queues.warnings(agents.iter().map(|agent| &*agent.name).zip(&offers)).iter().for_each(warn);
    print_line("ok")?;
    Ok(0)
}

async fn list_standings(mut client: Client, json: bool) -> Result<u8> {
    master_revision::require_current(&client, "--users").await?;
    let mut all = collect(client.list_standings(pb::ListStandingsRequest {}).await).await?;
    all.sort_by(|a, b| a.queue.cmp(&b.queue).then(a.share.total_cmp(&b.share)));
    let all = all.into_iter().map(|one| Standing {
        used: json::amounts(&json::quantities(&one.used)),
        queue: one.queue,
        user: one.user,
        recent_gpu_hours: one.gpu_hours,
        recent_cpu_hours: one.cpu_hours,
        share: one.share,
    });
    let row = |one: Standing| {
        let [gpu_hours, cpu_hours] =
            [one.recent_gpu_hours, one.recent_cpu_hours].map(|hours| format!("{hours:.1}"));
        [
            one.queue,
            one.user,
            format!("{:.0}%", one.share * 100.0),
            gpu_hours,
            cpu_hours,
            format_amounts(&one.used, false),
        ]
    };
    match json {
        true => print_json(&all.collect::<Vec<_>>())?,
        false => print_table(
            ["QUEUE", "USER", "SHARE", "RECENT GPU-HOURS", "RECENT CPU-HOURS", "USED"],
            all.map(row),
        )?,
    }
    Ok(0)
}

fn format_amounts(amounts: &Map<String, Value>, shows_zero: bool) -> String {
    let shown = amounts.iter().filter(|(_, amount)| shows_zero || **amount != 0);
    let text = shown.map(|(name, amount)| format!("{name}:{amount}")).collect::<Vec<_>>().join(";");
    if text.is_empty() { "-".to_owned() } else { text }
}

fn row(queue: json::Queue) -> [String; 6] {
    [
        queue.name + if queue.removed { " (removed)" } else { "" },
        queue.weight.to_string(),
        format_amounts(&queue.guaranteed, true),
        format_amounts(&queue.max, true),
        format_amounts(&queue.used, false),
        format_amounts(&queue.pending, false),
    ]
}
