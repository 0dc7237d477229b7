//! `berth agents`.

use anyhow::Result;

use crate::{
    cli::{
        client::{Client, EventFeed, MasterFlag, answer, collect, persist},
        master_revision,
        output::{
            json,
            print::{headline, print_json, print_table, say},
        },
    },
    model::{CPUS, GPUS, MEM},
    rpc::pb::{self, change_agent_request::Change},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print an array of agents
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Give an agent no new tasks until it is resumed; evicts nothing, and lasts through a reboot
    Drain {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
        /// Why, for everyone who looks at the agent
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Return only once its tasks have ended
        #[arg(long)]
        wait: bool,
    },
    /// Give a drained agent tasks again
    Resume {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
    /// Forget an agent and requeue its tasks; if it is still alive, it kills them and exits
    Remove { name: String },
}

pub async fn run(args: Args) -> Result<u8> {
    let mut client = args.master.connect().await?;
    let (names, change, reason, wait) = match args.action {
        None => return list(&mut client, args.json).await,
        Some(Action::Drain { names, reason, wait }) => (names, Change::Drain, reason, wait),
        Some(Action::Resume { names }) => (names, Change::Resume, None, false),
        Some(Action::Remove { name }) => (vec![name], Change::Remove, None, false),
    };
    if reason.is_some() {
        master_revision::require_current(&client, "--reason").await?;
    }
    let (change, reason) = (change.into(), reason.unwrap_or_default());
    let mut last_seq = 0;
    for name in &names {
        let request = pb::ChangeAgentRequest { name: name.clone(), change, reason: reason.clone() };
        last_seq = answer(client.change_agent(request).await)?.last_seq;
    }
    for name in names.iter().filter(|_| wait) {
        until_idle(client.clone(), name, last_seq).await?;
    }
    Ok(0)
}

/// Counts the agent's tasks again after each attempt that ends later than the event `after`.
async fn until_idle(client: Client, name: &str, after: u64) -> Result<()> {
    let request = pb::WatchEventsRequest { job: None, after: Some(after), follow: true };
    let mut events = EventFeed::new(client.clone(), request);
    loop {
        let find = |mut client: Client| async move {
            let found = client.list_agents(pb::ListAgentsRequest { name: name.to_owned() }).await?;
            found.into_inner().message().await.map(Into::into)
        };
        let agent: Option<pb::Agent> = persist(&client, find).await?;
        match agent.map_or(0, |agent| agent.live_tasks) {
            0 => return Ok(()),
            left => say(format_args!("berth: waiting for {left} task(s) on {name}")),
        }
        while let Some(event) = events.next().await? {
            if matches!(event.change, Some(pb::event::Change::Task(task)) if task.attempt_ended) {
                break;
            }
        }
    }
}

async fn list(client: &mut Client, json: bool) -> Result<u8> {
    let agents = collect(client.list_agents(pb::ListAgentsRequest::default()).await).await?;
    let header = [
        "AGENT",
        "STATE",
        "TASKS",
        "CPUS USED",
        "MIB USED",
        "GPUS USED",
        "DEVICES",
        "VERSION",
        "MESSAGE",
    ];
    match json {
        true => print_json(&agents.into_iter().map(json::Agent::from).collect::<Vec<_>>())?,
        false => print_table(header, agents.into_iter().map(row))?,
    }
    Ok(0)
}

fn row(agent: pb::Agent) -> [String; 9] {
    let is_disconnected = !agent.connected && agent.state() != pb::AgentState::Unreachable;
    let agent = json::Agent::from(agent);
    let usage = |name: &str| {
        let amounts = agent.used.get(name).zip(agent.resources.get(name));
        amounts.map(|(used, total)| format!("{used}/{total}")).unwrap_or_default()
    };
    let cpus = usage(CPUS);
    let mem = usage(MEM);
    let gpus = usage(GPUS) + if agent.simulated { " simulated" } else { "" };
    let state = match (is_disconnected, agent.host_fault) {
        (true, _) => format!("{} (disconnected)", agent.state),
        (false, true) => format!("{} (host fault)", agent.state),
        (false, false) => agent.state.to_owned(),
    };
    [
        agent.name,
        state,
        agent.live_tasks.to_string(),
        cpus,
        mem,
        gpus,
        agent.device_control,
        agent.version,
        headline(agent.message.as_deref()),
    ]
}
