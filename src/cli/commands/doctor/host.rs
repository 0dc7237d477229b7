//! The checks of the host itself. Each does what an agent would do as it starts.

use std::collections::BTreeMap;

use anyhow::Result;
use uuid::Uuid;

use super::Finding;
use crate::{
    agent::Agent,
    cli::flags::host::HostFlags,
    containerizer::{self, Containerizer},
    gpu::{
        self, Inventory,
        nvml::{Failure, PERSISTENCE_HELP},
    },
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
    if !flags.simulates() && gpu::is_fenced(&flags.dev_root()) {
        let fenced = "this shell is fenced off from GPUs, so the driver was not checked\n  \
                      help: run `systemd-run --pipe --wait berth doctor`";
        return (Finding::warning(fenced), None);
    }
    let config = flags.gpu_config(None);
    let discovery = Inventory::discover(&config, Uuid::new_v4(), BTreeMap::new(), MAX_DURATION);
    let inventory = match discovery.await {
        Ok((inventory, _)) => inventory,
        Err(error) => return (Finding::failed(error), None),
    };
    let finding = judge(&inventory, flags.dev_root().join("nvidiactl").exists());
    (finding, Some(inventory).filter(|inventory| inventory.units().next().is_some()))
}

fn judge(inventory: &Inventory, has_nodes: bool) -> Finding {
    let is_a_choice = |problem: &&Failure| matches!(problem, Failure::NoMigInstances(_));
    if let Some(problem) = inventory.problems.iter().find(|problem| !is_a_choice(problem)) {
        // A host without GPUs can still run other tasks.
        let is_without = problem.is_absent_driver() && !has_nodes;
        return if is_without { Finding::warning(problem) } else { Finding::failed(problem) };
    }
    for gpu in inventory.units() {
        if let Some(trouble) = inventory.readings.get(&gpu.uuid).and_then(|r| r.trouble.as_ref()) {
            return Finding::failed(format!("GPU {} is withheld: {}", gpu.index, trouble.why()));
        }
    }
    if let Some(problem) = inventory.problems.first() {
        return Finding::warning(problem);
    }
    let models: Vec<&str> = inventory.found.iter().map(|found| found.gpu.model.as_str()).collect();
    if models.is_empty() {
        return Finding::warning("there are no GPUs\n  help: see what `nvidia-smi -L` says");
    }
    let groups = models.chunk_by(|a, b| a == b).map(|same| format!("{} x {}", same.len(), same[0]));
    let version = inventory.driver_version.as_ref().map(|version| format!("; driver {version}"));
    let summary = groups.collect::<Vec<_>>().join(", ") + &version.unwrap_or_default();
    match inventory.sleeping.len() {
        0 => Finding::ok(summary),
        count => Finding::warning(format!(
            "{summary}; {count} of them sleep when unused, and take seconds to wake\n  help: {PERSISTENCE_HELP}"
        )),
    }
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
