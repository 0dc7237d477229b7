//! Reads one GPU's utilization, memory, processes and health from NVML.

use nvml_wrapper::{
    Device, enums::device::SampleValue, error::NvmlError, structs::device::FieldId,
};

use super::{describe::instance_handles, library::is_unsupported};
use crate::{
    gpu::{
        DetectedGpu, Roots,
        fabric_manager::FabricManager,
        nodes,
        nvml::{GpuProcess, HealthProblem, Reading, Readings},
    },
    sys::{self, FabricState, ProcessList},
};

/// `NVML_FI_DEV_GET_GPU_RECOVERY_ACTION`: what newer drivers say must be done to recover a GPU.
const RECOVERY_ACTION: FieldId = FieldId(230);
const FABRIC_HELP: &str =
    "help: run `systemctl start nvidia-fabricmanager`; its version must be the driver's";

pub struct Reader<'a> {
    roots: &'a Roots,
    found: &'a DetectedGpu,
    device: Device<'a>,
    instances: Vec<Device<'a>>,
    has_long_process_entries: bool,
    /// `None` on a host that needs no fabric manager.
    fabric_manager: Option<FabricManager>,
}

impl<'a> Reader<'a> {
    pub fn new(
        roots: &'a Roots,
        found: &'a DetectedGpu,
        device: Device<'a>,
        instances: Vec<Device<'a>>,
    ) -> Self {
        let version = device.nvml().sys_driver_version().unwrap_or_default();
        Self {
            roots,
            found,
            device,
            instances,
            has_long_process_entries: has_long_process_entries(&version),
            fabric_manager: FabricManager::if_needed(&roots.driver),
        }
    }

    /// Returns a reading for the GPU or, in MIG mode, for each of its instances.
    pub fn read(&mut self) -> Readings {
        let gpu_problem = self
            .recovery_action()
            .or_else(|| self.failed_remapping())
            .or_else(|| self.mig_change())
            .or_else(|| self.fabric_problem());
        let handles = match self.found.instances {
            Some(_) => self.instances.as_slice(),
            None => std::slice::from_ref(&self.device),
        };
        let mut readings = Readings::new();
        for (unit, device) in self.found.units().zip(handles) {
            let mut reading = self.read_unit(device);
            let is_fatal =
                matches!(reading.problem, Some(HealthProblem::Fault(_) | HealthProblem::Driver(_)));
            if !is_fatal {
                let nodes = nodes::required(self.roots, self.found, &unit.uuid);
                let missing_node = nodes.err().map(|error| HealthProblem::Unfit(error.to_string()));
                reading.problem = gpu_problem.clone().or(reading.problem).or(missing_node);
            }
            readings.insert(unit.uuid.clone(), reading);
        }
        readings
    }

    fn recovery_action(&self) -> Option<HealthProblem> {
        let field = self.device.field_values_for(&[RECOVERY_ACTION]).ok()?.pop()?.ok()?;
        let action = match field.value.ok()? {
            SampleValue::U32(action) => action.into(),
            SampleValue::U64(action) => action,
            _ => return None,
        };
        match action {
            1 => Some(HealthProblem::Fault("the driver says that it needs a reset".into())),
            2 => Some(HealthProblem::Fault("the driver says that the host needs a reboot".into())),
            // The two kinds of drain, which let running tasks finish.
            3 | 4 => Some(HealthProblem::Unfit("the driver asks for it to be drained".into())),
            _ => None,
        }
    }

    fn mig_change(&self) -> Option<HealthProblem> {
        let uuids =
            |handles: Vec<Device<'_>>| handles.iter().flat_map(Device::uuid).collect::<Vec<_>>();
        let now = instance_handles(&self.device).ok()?.map(uuids);
        let before =
            self.found.instances.as_ref().map(|instances| {
                instances.iter().map(|instance| instance.gpu.uuid.clone()).collect()
            });
        (now != before)
            .then(|| HealthProblem::UnfitUntilReopened("its MIG instances have changed".into()))
    }

    /// A failed row remapping is permanent: it stays after its XID, a reset and a reboot.
    fn failed_remapping(&self) -> Option<HealthProblem> {
        let why = "a row remapping has failed, so its memory has a fault that it cannot mend\n  \
                   help: see `nvidia-smi -q -d ROW_REMAPPER`, and have the GPU replaced";
        sys::has_remapping_failed(&self.device).ok()?.then(|| HealthProblem::Unfit(why.into()))
    }

    /// On a host with NVSwitches and no working fabric manager, NVML lists every GPU as usual, but
    /// CUDA fails with error 802.
    fn fabric_problem(&mut self) -> Option<HealthProblem> {
        let cause = match sys::fabric_state(&self.device) {
            FabricState::Registered => return None,
            FabricState::Waiting => "the fabric manager has not registered it".to_owned(),
            FabricState::Refused(error) => {
                let why = format!("the fabric manager has refused it: {error}\n  {FABRIC_HELP}");
                return Some(HealthProblem::UnfitUntilReopened(why));
            }
            // Before Hopper, NVML does not report the state. MIG instances use no NVLink.
            FabricState::Unknown => {
                let manager = self.fabric_manager.as_mut()?;
                if self.found.instances.is_some() || manager.is_running() {
                    return None;
                }
                "this host has NVSwitches, and the fabric manager is not running".to_owned()
            }
        };
        Some(HealthProblem::Unfit(format!("{cause}\n  {FABRIC_HELP}")))
    }

    fn read_unit(&self, device: &Device<'_>) -> Reading {
        use NvmlError::*;
        let processes = self.processes(device);
        let rates = device.utilization_rates();
        let memory = device.memory_info();
        let errors = [processes.as_ref().err(), rates.as_ref().err(), memory.as_ref().err()];
        let fatal = errors.into_iter().flatten().find_map(|error| match error {
            GpuLost | ResetRequired => Some(HealthProblem::Fault(error.to_string())),
            Uninitialized | DriverNotLoaded | LibRmVersionMismatch => {
                Some(HealthProblem::Driver(error.to_string()))
            }
            _ => None,
        });
        let cannot_list = match &processes {
            Err(error) if !is_unsupported(error) => {
                Some(HealthProblem::Unfit(format!("its processes cannot be listed: {error}")))
            }
            _ => None,
        };
        Reading {
            utilization: rates.ok().map(|rates| rates.gpu.min(100)),
            memory_used_mib: memory.ok().map(|memory| memory.used >> 20),
            processes: processes.unwrap_or_default(),
            problem: fatal.or(cannot_list),
        }
    }

    fn processes(&self, device: &Device<'_>) -> Result<Vec<GpuProcess>, NvmlError> {
        let list = |which| sys::running_processes(device, which, self.has_long_process_entries);
        let compute = list(ProcessList::Compute)?;
        let graphics = if compute.is_empty() {
            Vec::new()
        } else {
            list(ProcessList::Graphics).unwrap_or_default()
        };
        let describe = |(pid, bytes): (u32, Option<u64>)| GpuProcess {
            pid,
            memory_mib: bytes.map(|bytes| bytes >> 20),
            has_graphics_context: graphics.iter().any(|(graphics_pid, _)| *graphics_pid == pid),
        };
        Ok(compute.into_iter().map(describe).collect())
    }
}

/// Drivers 535.43 to 535.86 added a field to each entry, and 535.98 took it away again.
fn has_long_process_entries(driver_version: &str) -> bool {
    let mut numbers = driver_version.split('.').map(str::parse::<u32>);
    matches!((numbers.next(), numbers.next()), (Some(Ok(535)), Some(Ok(43..98))))
}

#[test]
fn only_the_first_535_drivers_have_long_process_entries() {
    for version in ["535.43.02", "535.54.03", "535.86.10"] {
        assert!(has_long_process_entries(version), "{version}");
    }
    for version in ["530.41.03", "535.98", "535.104.05", "550.54.15", ""] {
        assert!(!has_long_process_entries(version), "{version}");
    }
}
