//! The checks of the host itself. Each does what an agent would do as it starts.

use std::collections::BTreeMap;

use anyhow::Result;
use uuid::Uuid;

use super::finding::Finding;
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
    Agent::check_privileges().map_or_else(Finding::from_error, |()| Finding::ok("running as root"))
}

pub fn kernel() -> Finding {
    let describe = |release| Finding::ok(format!("Linux {release} on {}", std::env::consts::ARCH));
    containerizer::check_kernel().map_or_else(Finding::from_error, describe)
}

pub fn cgroups(flags: &HostFlags) -> Finding {
    let start_containerizer = || -> Result<String> {
        let name = format!("berth-doctor-{}", std::process::id());
        let containerizer = Containerizer::start(&flags.container_config(), &name, Vec::new())?;
        containerizer.parent().remove_if_unused();
        Ok(containerizer.to_string())
    };
    Finding::from_result(start_containerizer())
}

/// Also returns the inventory, if it has GPUs.
pub async fn driver(flags: &HostFlags) -> (Finding, Option<Inventory>) {
    if !flags.simulates() && gpu::is_fenced(&flags.dev_root()) {
        let finding = Finding::warning(
            "this shell is fenced off from GPUs, so the driver was not checked",
            "run `systemd-run --pipe --wait berth doctor`",
        );
        return (finding, None);
    }
    let config = flags.gpu_config(None);
    let discovery = Inventory::discover(&config, Uuid::new_v4(), BTreeMap::new(), MAX_DURATION);
    let inventory = match discovery.await {
        Ok((inventory, _)) => inventory,
        Err(error) => return (Finding::from_error(error), None),
    };
    let finding = check_inventory(&inventory, flags.dev_root().join("nvidiactl").exists());
    (finding, Some(inventory).filter(|inventory| inventory.units().next().is_some()))
}

fn check_inventory(inventory: &Inventory, has_nodes: bool) -> Finding {
    // An operator may have enabled MIG and not made instances yet, so that is only a warning.
    let is_mig_setup = |problem: &&Failure| matches!(problem, Failure::NoMigInstances(_));
    if let Some(problem) = inventory.problems.iter().find(|problem| !is_mig_setup(problem)) {
        // A host without GPUs can still run other tasks.
        let has_no_gpus = problem.is_absent_driver() && !has_nodes;
        let finding = Finding::from_error(problem);
        return if has_no_gpus { finding.into_warning() } else { finding };
    }
    for gpu in inventory.units() {
        if let Some(problem) = inventory.readings.get(&gpu.uuid).and_then(|r| r.problem.as_ref()) {
            return Finding::from_error(format!(
                "GPU {} is withheld: {}",
                gpu.index,
                problem.message()
            ));
        }
    }
    if let Some(problem) = inventory.problems.first() {
        return Finding::from_error(problem).into_warning();
    }
    let models: Vec<&str> = inventory.gpus.iter().map(|found| found.gpu.model.as_str()).collect();
    if models.is_empty() {
        return Finding::warning("there are no GPUs", "see what `nvidia-smi -L` says");
    }
    let groups = models.chunk_by(|a, b| a == b).map(|same| format!("{} x {}", same.len(), same[0]));
    let version = inventory.driver_version.as_ref().map(|version| format!("; driver {version}"));
    let summary = groups.collect::<Vec<_>>().join(", ") + &version.unwrap_or_default();
    match inventory.sleeping.len() {
        0 => Finding::ok(summary),
        count => Finding::warning(
            format!("{summary}; {count} of them sleep when unused, and take seconds to wake"),
            PERSISTENCE_HELP,
        ),
    }
}

pub fn nodes(inventory: &Inventory) -> Finding {
    let all: Vec<String> = inventory.units().map(|gpu| gpu.uuid.clone()).collect();
    inventory.nodes(&all).map_or_else(Finding::from_error, |nodes| {
        let names: Vec<_> = nodes.allowed.iter().map(|node| node.name.to_string_lossy()).collect();
        Finding::ok(names.join(" "))
    })
}

/// Reports whether logins are fenced off from GPUs. Either is fine: it is the operator's choice.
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
        Err(error) => Finding::from_error(error).into_warning(),
    }
}
