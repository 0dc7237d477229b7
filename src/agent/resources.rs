//! What the agent offers: `--resources`, completed with what the host has.

use crate::{
    containerizer,
    gpu::Inventory,
    model::{CPUS, GPUS, MEM, MIG_PREFIX, Ports, Quantities, Resources, Scalar},
};

/// These are below the ports that Linux gives to outgoing connections.
const DEFAULT_PORTS: (u16, u16) = (31000, 32000);

/// Adds the CPUs, memory and ports that `resources` does not name. This reads cgroup files, so it
/// is done once, at startup.
pub fn with_host_defaults(mut resources: Resources) -> Resources {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    resources.or_default(CPUS, Scalar::whole(cpus as u64));
    resources.or_default(MEM, Scalar::whole(containerizer::host_memory_mib()));
    resources.or_default_ports(Ports::from_ranges(vec![DEFAULT_PORTS]).unwrap_or_default());
    resources
}

/// Adds the GPUs and MIG instances that `resources` does not name, and lowers the counts that it
/// does name to what the inventory has.
pub fn with_gpus(mut resources: Resources, inventory: &Inventory) -> Resources {
    let unit_names: Vec<String> = inventory.units().map(|unit| unit.resource()).collect();
    let found: Quantities = unit_names.iter().map(|name| (name.as_str(), Scalar::ONE)).collect();
    let named = resources.total();
    let named_profiles =
        named.iter().map(|(name, _)| name).filter(|name| name.starts_with(MIG_PREFIX));
    for name in unit_names.iter().map(String::as_str).chain([GPUS]).chain(named_profiles) {
        resources.or_default(name, found.get(name));
        resources.cap(name, found.get(name));
    }
    resources
}
