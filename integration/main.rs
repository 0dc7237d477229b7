//! The tests that need root. Each drives the built binary against the kernel's own cgroups and
//! namespaces; only the NVIDIA driver has a stand-in.
//!
//! A test's name begins with what it needs. If the host lacks any of that, the test is ignored with
//! the reason, or fails if `CI` is set.
#![allow(non_snake_case)]

mod access;
mod agent_flags;
mod archives;
mod availability;
mod cards;
mod commands;
mod confinement;
mod crashes;
mod cuda_images;
mod disks;
mod doctor;
mod etcd_access;
mod exec;
mod fence;
mod fleet;
mod gangs;
mod health;
mod images;
mod limits;
mod local;
mod monitoring;
mod nvidia;
mod outside;
mod programs;
mod protocol;
mod pulls;
mod recovery;
mod registry_faults;
mod registry_logins;
mod registry_policy;
mod sharing;
mod silence;
mod stored;
mod support;
mod systemd;
mod tunnel;

fn main() -> std::process::ExitCode {
    let suites = [
        access::tests(),
        agent_flags::tests(),
        archives::tests(),
        availability::tests(),
        cards::tests(),
        commands::tests(),
        confinement::tests(),
        crashes::tests(),
        cuda_images::tests(),
        disks::tests(),
        doctor::tests(),
        etcd_access::tests(),
        exec::tests(),
        fence::tests(),
        fleet::tests(),
        gangs::tests(),
        health::tests(),
        images::tests(),
        limits::tests(),
        local::tests(),
        monitoring::tests(),
        nvidia::tests(),
        outside::tests(),
        programs::tests(),
        protocol::tests(),
        pulls::tests(),
        recovery::tests(),
        registry_faults::tests(),
        registry_logins::tests(),
        registry_policy::tests(),
        sharing::tests(),
        silence::tests(),
        stored::tests(),
        systemd::tests(),
        tunnel::tests(),
    ];
    support::run(suites.into_iter().flatten())
}
