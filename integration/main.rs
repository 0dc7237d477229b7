//! The tests that need root. Each drives the built binary against the kernel's own cgroups and
//! namespaces; only the NVIDIA driver has a stand-in.
//!
//! A test's name begins with what it needs. If the host lacks any of that, the test is ignored with
//! the reason, or fails if `CI` is set.
#![allow(non_snake_case)]

mod access;
mod agent_flags;
mod availability;
mod commands;
mod confinement;
mod crashes;
mod disks;
mod doctor;
mod fence;
mod fleet;
mod gangs;
mod limits;
mod local;
mod outside;
mod programs;
mod protocol;
mod recovery;
mod sharing;
mod silence;
mod stored;
mod support;
mod systemd;

fn main() -> std::process::ExitCode {
    let suites = [
        access::tests(),
        agent_flags::tests(),
        availability::tests(),
        commands::tests(),
        confinement::tests(),
        crashes::tests(),
        disks::tests(),
        doctor::tests(),
        fence::tests(),
        fleet::tests(),
        gangs::tests(),
        limits::tests(),
        local::tests(),
        outside::tests(),
        programs::tests(),
        protocol::tests(),
        recovery::tests(),
        sharing::tests(),
        silence::tests(),
        stored::tests(),
        systemd::tests(),
    ];
    support::run(suites.into_iter().flatten())
}
