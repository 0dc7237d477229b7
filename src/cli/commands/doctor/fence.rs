//! Proves the fence with real tasks, which run `berth gpus --probe`.

use std::{os::unix::ffi::OsStringExt, time::Duration};

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;

use crate::{
    cli::{
        client::{Client, collect},
        commands::{submit::submit, wait},
        flags::host::HostFlags,
        local,
    },
    model::{CPUS, GPUS, JobSpec, MEM, OsText, Scalar, Target, TaskSpec},
    rpc::pb,
};

/// One entry of `berth gpus --probe --json`.
#[derive(Deserialize)]
struct Node {
    node: String,
    access: Access,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Access {
    Denied,
    #[serde(other)]
    NotDenied,
}

pub async fn prove(flags: HostFlags, has_gpus: bool) -> Result<String> {
    let flags = if has_gpus { flags } else { flags.with_simulated_gpus(2) };
    let kind = if flags.simulates() { "simulated GPU" } else { "GPU" };
    local::with_own_daemons(flags, async |client| {
        let nodes = probe(&client, 0).await?.unwrap_or_default();
        expect_open(&nodes, 0)?;
        let with_one = match probe(&client, 1).await? {
            Some(nodes) => {
                expect_open(&nodes, 1)?;
                "a task with one opens just that"
            }
            None => "all are in use, so none was granted",
        };
        Ok(format!("a task with no {kind} is denied all {}; {with_one}", nodes.len()))
    })
    .await
}

fn expect_open(nodes: &[Node], granted: usize) -> Result<()> {
    let open: Vec<&str> =
        nodes.iter().filter(|node| node.access != Access::Denied).map(|node| &*node.node).collect();
    ensure!(
        open.len() == granted && !nodes.is_empty(),
        "a task with {granted} GPUs could open [{}]\n  help: check the nodes' numbers with `ls -l /dev/nvidia*`, \
         and that no cgroup above the agent denies them; do not share this host until this passes",
        open.join(", ")
    );
    Ok(())
}

/// Runs a task with `gpus` GPUs, and returns its access to each `/dev/nvidiaN`. Returns `None` if
/// the task would have to wait.
async fn probe(client: &Client, gpus: u64) -> Result<Option<Vec<Node>>> {
    let program = OsText(std::env::current_exe()?.into_os_string().into_vec());
    let task = TaskSpec {
        command: [program, "gpus".into(), "--probe".into(), "--json".into()].into(),
        workdir: "/".into(),
        // The task has each kind of limit, to show that this host can set them.
        resources: [(CPUS, Scalar::ONE), (MEM, Scalar::whole(128)), (GPUS, Scalar::whole(gpus))]
            .into_iter()
            .collect(),
        cpu_limit: Some(Scalar::ONE),
        time_limit: Some(Duration::from_secs(120)),
        ..TaskSpec::default()
    };
    let spec = JobSpec { requeue: false, ..JobSpec::new("doctor".to_owned(), task) };
    let pb::SubmitJobResponse { job, message, .. } = submit(client, spec).await?;
    if !message.is_empty() {
        return Ok(None);
    }
    let end = wait::until_end(client.clone(), Target { job, index: None }).await?;
    ensure!(end.reason == 0, "a trial task failed: {}", end.message);
    let request =
        pb::ReadOutputRequest { task: Some(pb::TaskId { job, index: 0 }), ..Default::default() };
    let pieces = collect(client.clone().read_output(request).await).await?;
    let stdout = pieces
        .iter()
        .filter(|piece| piece.stream() == pb::OutputStream::Stdout)
        .flat_map(|piece| piece.data.to_vec());
    let mut nodes: Vec<Node> = serde_json::from_slice(&stdout.collect::<Vec<u8>>())
        .map_err(|error| anyhow!("a trial task's answer makes no sense: {error}"))?;
    nodes.retain(|node| {
        node.node.strip_prefix("/dev/nvidia").is_some_and(|minor| minor.parse::<u32>().is_ok())
    });
    Ok(Some(nodes))
}
