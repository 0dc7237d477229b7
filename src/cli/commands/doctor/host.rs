//! The checks of the host itself. Each does what an agent would do as it starts.

use anyhow::Result;

use super::Finding;
use crate::{
    agent::Agent,
    cli::flags::host::HostFlags,
    containerizer::{self, Containerizer},
    gpu::{self, Inventory},
    model::units::MAX_DURATION,
};

pub fn root() -> Finding {
    Agent::check_privileges().map_or_else(Finding::failed, |()| Finding::ok("running as root"))
}

pub fn kernel() -> Finding {
    let describe = |release| Finding::ok(format!("Linux {release} on {}", std::env::consts::ARCH));
    containerizer::check_kernel().map_or_else(Finding::failed, describe)
}

pub fn cgroups(flags: &HostFlags) -> Finding {
    let try_them = || -> Result<String> {
        let name = format!("berth-doctor-{}", std::process::id());
        let containerizer = Containerizer::start(&flags.container_config(), &name, Vec::new())?;
        containerizer.parent().remove_if_unused();
        Ok(containerizer.to_string())
    };
    Finding::of(try_them())
}

/// Also gives the inventory, if it has GPUs.
pub async fn driver(flags: &HostFlags) -> (Finding, Option<Inventory>) {
    let nodes = gpu::probe(&flags.dev_root()).unwrap_or_default();
    if !flags.simulates() && nodes.iter().any(|node| node.access == "denied") {
        let fenced = "this shell is fenced off from GPUs, so the driver was not checked\n  \
                      help: run `systemd-run --pipe --wait berth doctor`";
        return (Finding::warning(fenced), None);
    }
    let inventory = match Inventory::discover(
        &flags.gpu_config(None),
        uuid::Uuid::new_v4(),
        MAX_DURATION,
    )
    .await
    {
        Ok((inventory, _)) => inventory,
        Err(error) => return (Finding::failed(error), None),
    };
    let models: Vec<&str> = inventory.found.iter().map(|found| found.gpu.model.as_str()).collect();
    let finding = match inventory.problems.first() {
        // A host without GPUs can still run other tasks.
        Some(problem)
            if problem.is_absent_driver() && !flags.dev_root().join("nvidiactl").exists() =>
        {
            Finding::warning(problem)
        }
        Some(problem) => Finding::failed(problem),
        None if models.is_empty() => {
            Finding::warning("there are no GPUs\n  help: see what `nvidia-smi -L` says")
        }
        None => {
            let groups =
                models.chunk_by(|a, b| a == b).map(|same| format!("{} x {}", same.len(), same[0]));
            let version =
                inventory.driver_version.as_ref().map(|version| format!("; driver {version}"));
            Finding::ok(groups.collect::<Vec<_>>().join(", ") + &version.unwrap_or_default())
        }
    };
    (finding, Some(inventory).filter(|inventory| !inventory.found.is_empty()))
}

pub fn nodes(inventory: &Inventory) -> Finding {
    let all: Vec<String> = inventory.units().map(|gpu| gpu.uuid.clone()).collect();
    inventory.nodes(&all).map_or_else(Finding::failed, |nodes| {
        let names: Vec<_> = nodes.allowed.iter().map(|node| node.name.to_string_lossy()).collect();
        Finding::ok(names.join(" "))
    })
}

/// Only tells: whether logins should be fenced is the operator's choice.
pub fn logins() -> Finding {
    match containerizer::find_fences() {
        Ok(fenced) if fenced.is_empty() => {
            Finding::ok("not fenced: processes outside tasks can open any GPU")
        }
        Ok(fenced) => {
            let fenced: Vec<_> =
                fenced.iter().map(|directory| directory.to_string_lossy()).collect();
            Finding::ok(format!("GPUs are denied under {}", fenced.join(", ")))
        }
        Err(error) => Finding::warning(error),
    }
}
