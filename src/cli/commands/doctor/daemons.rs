//! The checks of the master and its agents.

use std::path::Path;

use super::Finding;
use crate::{
    cli::client::{DEFAULT_SOCKET, MasterFlag, collect},
    containerizer,
    rpc::{Address, pb},
};

/// By the unit that this host runs `daemon` in.
fn how_to_start(daemon: &str) -> String {
    let is_enabled = |unit: &String| {
        Path::new(&format!("/etc/systemd/system/multi-user.target.wants/{unit}.service")).exists()
    };
    match [format!("berth-{daemon}"), "berth".to_owned()].into_iter().find(is_enabled) {
        Some(unit) => format!(
            "see why it stopped with `journalctl -u {unit}`, and run `systemctl start {unit}`"
        ),
        None => format!("start it with `berth up` or `berth {daemon}`"),
    }
}

pub async fn check(flag: &MasterFlag) -> (Finding, Finding) {
    let ask = async {
        collect(flag.connect().await?.list_agents(pb::ListAgentsRequest::default()).await).await
    };
    let address = match flag.address() {
        Ok(address) => address,
        Err(error) => return (Finding::failed(format!("{error:#}")), Finding::skipped("a master")),
    };
    match ask.await {
        Ok(agents) => (Finding::ok(format!("it answers at {address}")), judge(&agents)),
        Err(error) => {
            let cause = error.to_string();
            let text = match cause.contains("does not lead") {
                true => cause,
                false => format!(
                    "{}\n  help: {}",
                    cause.lines().next().unwrap_or_default(),
                    how_to_start("master")
                ),
            };
            // A host that has not been set up yet may be asking whether it could be.
            let is_expected = address != Address::Socket(DEFAULT_SOCKET.into())
                || Path::new(DEFAULT_SOCKET).exists()
                || containerizer::is_unit("berth.service");
            (
                if is_expected { Finding::failed(text) } else { Finding::warning(text) },
                Finding::skipped("a master"),
            )
        }
    }
}

fn judge(agents: &[pb::Agent]) -> Finding {
    let start = how_to_start("agent");
    let has_quarantined_gpu =
        |agent: &&pb::Agent| agent.gpus.iter().any(|gpu| gpu.state() == pb::GpuState::Quarantined);
    if agents.is_empty() {
        Finding::failed(format!("no agent is registered\n  help: {start}"))
    } else if let Some(pb::Agent { name, .. }) = agents.iter().find(|agent| !agent.connected) {
        Finding::failed(format!(
            "agent {name} is not connected\n  help: {start}; or run `berth agents remove {name}` if it is gone for good"
        ))
    } else if let Some(pb::Agent { name, .. }) =
        agents.iter().find(|agent| agent.state() == pb::AgentState::Draining)
    {
        Finding::warning(format!(
            "agent {name} is draining\n  help: run `berth agents resume {name}`"
        ))
    } else if let Some(pb::Agent { name, .. }) = agents.iter().find(has_quarantined_gpu) {
        Finding::warning(format!("agent {name} has a quarantined GPU\n  help: see `berth gpus`"))
    } else {
        let each = agents.iter().map(|agent| {
            format!("{} (version {}, {} GPUs)", agent.name, agent.version, agent.gpus.len())
        });
        Finding::ok(each.collect::<Vec<_>>().join(", "))
    }
}
