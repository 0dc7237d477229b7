//! `berth queues`.

use anyhow::Result;
use serde_json::{Map, Value};

use crate::{
    cli::{
        client::{MasterFlag, collect},
        output::{
            json,
            print::{print_json, print_table},
        },
    },
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print an array of queues
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

pub async fn run(args: Args) -> Result<u8> {
    let queues = args.master.connect().await?.list_queues(pb::ListQueuesRequest {}).await;
    let queues: Vec<json::Queue> = collect(queues).await?.into_iter().map(Into::into).collect();
    let header = ["QUEUE", "WEIGHT", "GUARANTEED", "MAX", "USED", "PENDING"];
    match args.json {
        true => print_json(&queues)?,
        false => print_table(header, queues.into_iter().map(row))?,
    }
    Ok(0)
}

fn row(queue: json::Queue) -> [String; 6] {
    let format_amounts = |amounts: &Map<String, Value>, shows_zero: bool| {
        let shown = amounts.iter().filter(|(_, amount)| shows_zero || **amount != 0);
        let text =
            shown.map(|(name, amount)| format!("{name}:{amount}")).collect::<Vec<_>>().join(";");
        if text.is_empty() { "-".to_owned() } else { text }
    };
    [
        queue.name + if queue.removed { " (removed)" } else { "" },
        queue.weight.to_string(),
        format_amounts(&queue.guaranteed, true),
        format_amounts(&queue.max, true),
        format_amounts(&queue.used, false),
        format_amounts(&queue.pending, false),
    ]
}
