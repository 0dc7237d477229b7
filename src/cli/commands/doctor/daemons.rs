//! The checks of the master and its agents.

use std::path::Path;

use super::finding::Finding;
use crate::{
    cli::{
        client::{DEFAULT_SOCKET, MasterFlag, collect},
        output::print::headline,
    },
    containerizer,
    rpc::{Address, CodedError, ErrorCode, pb, socket_file},
};

/// Returns the finding for the master, and the one for its agents.
pub async fn check(flag: &MasterFlag) -> (Finding, Finding) {
    let address = match flag.address() {
        Ok(address) => address,
        Err(error) => return (Finding::from_error(error), Finding::skipped("a master")),
    };
    let list_agents = async {
        collect(flag.connect().await?.list_agents(pb::ListAgentsRequest::default()).await).await
    };
    match list_agents.await {
        Ok(agents) => (Finding::ok(format!("it answers at {address}")), check_agents(&agents)),
        // This host has joined a master elsewhere. To start one here would make a second cluster.
        Err(error) if matches!(&address, Address::Socket(path) if socket_file::leads_to_agent(path)) =>
        {
            let code = error.downcast_ref::<CodedError>().map(|coded| &coded.code);
            let lacks_only_login = code == Some(&ErrorCode::LoginRequired);
            let finding = Finding::from_error(error);
            let finding = if lacks_only_login { finding.into_warning() } else { finding };
            (finding, Finding::skipped("a master"))
        }
        Err(error) => {
            let finding = master_failure(&error);
            // On a host that has not been set up yet, the lack of a master is no failure.
            let is_master_expected = address != Address::Socket(DEFAULT_SOCKET.into())
                || Path::new(DEFAULT_SOCKET).exists()
                || containerizer::is_unit("berth.service");
            let finding = if is_master_expected { finding } else { finding.into_warning() };
            (finding, Finding::skipped("a master"))
        }
    }
}

fn master_failure(error: &anyhow::Error) -> Finding {
    match error.downcast_ref::<CodedError>() {
        // This master is running, so there is nothing to start.
        Some(coded) if coded.code.is_not_leader() => Finding::from_error(coded),
        _ => Finding::failed(headline(Some(&error.to_string())), how_to_start("master")),
    }
}

fn check_agents(agents: &[pb::Agent]) -> Finding {
    let start = how_to_start("agent");
    let is_draining = |agent: &&pb::Agent| agent.state() == pb::AgentState::Draining;
    let has_quarantined_gpu =
        |agent: &&pb::Agent| agent.gpus.iter().any(|gpu| gpu.state() == pb::GpuState::Quarantined);
    if agents.is_empty() {
        Finding::failed("no agent is registered", start)
    } else if let Some(pb::Agent { name, .. }) = agents.iter().find(|agent| !agent.connected) {
        Finding::failed(
            format!("agent {name} is not connected"),
            format!("{start}; or run `berth agents remove {name}` if it is gone for good"),
        )
    } else if let Some(pb::Agent { name, .. }) = agents.iter().find(is_draining) {
        Finding::warning(
            format!("agent {name} is draining"),
            format!("run `berth agents resume {name}`"),
        )
    } else if let Some(pb::Agent { name, .. }) = agents.iter().find(has_quarantined_gpu) {
        Finding::warning(format!("agent {name} has a quarantined GPU"), "see `berth gpus`")
    } else {
        let summaries = agents.iter().map(|agent| {
            format!("{} (version {}, {} GPUs)", agent.name, agent.version, agent.gpus.len())
        });
        Finding::ok(summaries.collect::<Vec<_>>().join(", "))
    }
}

/// Names the systemd unit that runs `daemon` on this host, or else the command that does.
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

#[cfg(test)]
mod tests {
    use tonic::Status;

    use super::*;
    use crate::cli::client::failure;

    #[test]
    fn the_code_and_not_the_message_shows_that_the_master_runs() {
        let remedy = |status| master_failure(&failure(status)).remedy.unwrap();
        let message = "reworded\n  help: repair etcd".to_owned();
        let standby = CodedError { code: ErrorCode::EtcdUnavailable, message };
        assert_eq!(remedy(standby.into()), "repair etcd");
        assert_eq!(remedy(Status::internal("a disk does not lead")), how_to_start("master"));
    }
}
