use std::sync::Arc;

use super::*;
use crate::{
    containerizer::{
        cgroup::{Cgroups, Controller::*, DeviceRule, Directory, Version},
        plan::Mount,
    },
    gpu::{DeviceNode, Nodes},
    model::{AttemptId, Resources, TaskId, TaskSpec, Term, User},
};

fn spec(resources: &str) -> TaskSpec {
    TaskSpec { resources: resources.parse::<Resources>().unwrap().total(), ..TaskSpec::default() }
}

fn gpu_node(minor: u32) -> DeviceNode {
    DeviceNode { name: format!("nvidia{minor}").into(), major: 195, minor }
}

fn planned(version: Version, spec: TaskSpec) -> Plan {
    let host = Host {
        parent: Cgroups(vec![Directory {
            path: "/sys/fs/cgroup/berth".into(),
            mount_point: "/sys/fs/cgroup".into(),
            version,
            controllers: vec![Devices, Cpu, Memory, Pids],
        }]),
        cgroup_mount_points: vec!["/sys/fs/cgroup".into(), "/mnt/cgroup".into()],
        hidden_dirs: vec!["/state/agent".into()],
        scratch_dir: "/scratch".into(),
        memory_mib: 4096,
        kernel_max_processes: 2000,
        task_max_processes: 500,
    };
    let launch = Launch {
        fetch_failure: None,
        reported_index: 3,
        id: AttemptId(uuid::Uuid::nil()),
        term: Term { cluster_id: String::new(), epoch: 1 },
        boot_id: String::new(),
        agent_id: None,
        task: TaskId { job: 42, index: 3 },
        attempt: 1,
        task_count: 4,
        user: User::root(),
        queue: String::new(),
        spec: Arc::new(spec),
        checks_user: false,
        grant: Default::default(),
        may_be_handed_back: false,
        ports: Vec::new(),
        rendezvous: None,
    };
    let nodes = Nodes { allowed: vec![gpu_node(2), gpu_node(5)], denied: vec![gpu_node(0)] };
    plan(
        &host,
        &Request {
            agent_name: "node1",
            driver: None,
            gpu_addresses: &[],
            cpusets: &Default::default(),
            launch: &launch,
            gpus: &["GPU-a".into(), "GPU-b".into()],
            nodes: &nodes,
        },
    )
}

fn settings(version: Version) -> Vec<String> {
    let spec = TaskSpec { cpu_limit: Some("1.5".parse().unwrap()), ..spec("cpus:2;mem:1") };
    planned(version, spec).settings.iter().map(|s| format!("{}={}", s.file, s.value)).collect()
}

#[test]
fn limits_are_written_in_each_versions_units() {
    let v1 = [
        "cpu.shares=2048",
        "cpu.cfs_period_us=100000",
        "cpu.cfs_quota_us=150000",
        "memory.limit_in_bytes=1048576",
        "memory.memsw.limit_in_bytes=1048576",
        "pids.max=500",
    ];
    let v2 = [
        "cpu.weight=80",
        "cpu.max=150000 100000",
        "memory.oom.group=1",
        "memory.max=1048576",
        "memory.swap.max=0",
        "pids.max=500",
    ];
    assert_eq!(settings(Version::V1), v1);
    assert_eq!(settings(Version::V2), v2);
}

#[test]
fn every_gpu_has_a_node_but_only_granted_ones_have_a_rule() {
    let plan = planned(Version::V2, spec("cpus:1"));
    let of_gpus = plan.allowed_devices.iter().filter(|rule| rule.major == 195).copied();
    let expected = [2, 5].map(|minor| DeviceRule { major: 195, minor: Some(minor) });
    assert_eq!(of_gpus.collect::<Vec<_>>(), expected);
    assert!([0, 2, 5].iter().all(|&minor| plan.nodes.contains(&gpu_node(minor))));
}

#[test]
fn the_callers_variables_cannot_name_other_gpus() {
    let environment = vec!["CUDA_VISIBLE_DEVICES=7".into(), "PYTHONUNBUFFERED=".into()];
    let process = planned(Version::V2, TaskSpec { environment, ..spec("cpus:1") }).process;
    assert_eq!(process.variable("CUDA_VISIBLE_DEVICES").unwrap(), "0,1");
    assert_eq!(process.variable("BERTH_GPUS").unwrap(), "GPU-a,GPU-b");
    assert_eq!(process.variable("PYTHONUNBUFFERED").unwrap(), "");
}

#[test]
fn the_output_path_names_the_job_and_the_task() {
    let spec = TaskSpec { output_file: Some("%j-%t.100%%j%x%".into()), ..spec("cpus:1") };
    assert_eq!(planned(Version::V2, spec).process.spec.output_file, Some("42-3.100%j%x%".into()));
}

#[test]
fn cgroups_are_read_only_wherever_mounted_and_the_agents_state_is_hidden() {
    let mounts = planned(Version::V2, spec("cpus:1")).mounts;
    assert!(mounts.contains(&Mount::ReadOnly("/sys".into())));
    assert!(mounts.contains(&Mount::ReadOnly("/mnt/cgroup".into())));
    assert!(mounts.contains(&Mount::Hide("/state/agent".into())));
}
