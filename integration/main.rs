//! The tests that need root. Each drives the built binary against the kernel's own cgroups and
//! namespaces; only the NVIDIA driver has a stand-in.
//!
//! A test's name begins with what it needs. If the host lacks any of that, the test is ignored with
//! the reason, or fails if `CI` is set.
#![allow(non_snake_case)]

mod agent_flags;
mod agent_lifecycle;
mod authorization;
mod clock_steps;
mod collisions;
mod confinement;
mod cpu_pinning;
mod crashes;
mod cuda_images;
mod device_flags;
mod disk_space;
mod doctor;
mod etcd_access;
mod exec;
mod fence;
mod forward;
mod gangs;
mod gpu_health;
mod gpu_selection;
mod high_availability;
mod host_faults;
mod housekeeping;
mod image_archives;
mod image_fetches;
mod image_pulls;
mod images;
mod inheritance;
mod job_control;
mod job_life;
mod labels;
mod monitoring;
mod nested;
mod nvidia;
mod operators;
mod page;
mod protocol;
mod queues;
mod recovery;
mod registry_faults;
mod registry_logins;
mod registry_policy;
mod release;
mod remote_hosts;
mod resource_limits;
mod run_local;
mod slurm;
mod soak;
mod ssh;
mod stalls;
mod state_on_disk;
mod steps;
mod stopping;
mod support;
mod systemd;
mod task_environment;
mod tunnel;

fn main() -> std::process::ExitCode {
    let suites = [
        agent_flags::tests(),
        agent_lifecycle::tests(),
        authorization::tests(),
        clock_steps::tests(),
        collisions::tests(),
        confinement::tests(),
        cpu_pinning::tests(),
        crashes::tests(),
        cuda_images::tests(),
        device_flags::tests(),
        disk_space::tests(),
        doctor::tests(),
        etcd_access::tests(),
        exec::tests(),
        fence::tests(),
        forward::tests(),
        gangs::tests(),
        gpu_health::tests(),
        gpu_selection::tests(),
        high_availability::tests(),
        host_faults::tests(),
        housekeeping::tests(),
        image_archives::tests(),
        image_fetches::tests(),
        image_pulls::tests(),
        images::tests(),
        inheritance::tests(),
        job_control::tests(),
        job_life::tests(),
        labels::tests(),
        operators::tests(),
        page::tests(),
        monitoring::tests(),
        nested::tests(),
        nvidia::tests(),
        protocol::tests(),
        queues::tests(),
        recovery::tests(),
        registry_faults::tests(),
        registry_logins::tests(),
        registry_policy::tests(),
        release::tests(),
        remote_hosts::tests(),
        resource_limits::tests(),
        run_local::tests(),
        slurm::tests(),
        soak::tests(),
        ssh::tests(),
        stalls::tests(),
        state_on_disk::tests(),
        steps::tests(),
        stopping::tests(),
        systemd::tests(),
        task_environment::tests(),
        tunnel::tests(),
    ];
    support::run(suites.into_iter().flatten())
}
