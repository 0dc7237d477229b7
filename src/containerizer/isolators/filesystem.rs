//! The host's files, less what would let a task out of its fence.

use std::path::PathBuf;

use super::{Host, Request};
use crate::{
    containerizer::{Plan, plan::Mount},
    model::{MEM, Scalar, units::bytes_of},
};

const READ_ONLY: [&str; 5] = ["/sys", "/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"];

/// Through these a task could have the host start a process that is not fenced.
const HIDDEN: [&str; 17] = [
    "/run/user",
    "/run/dbus",
    "/run/systemd/private",
    "/run/docker.sock",
    "/run/docker",
    "/run/containerd",
    "/run/podman",
    "/run/crio",
    "/run/k3s",
    "/run/buildkit",
    "/run/libvirt",
    "/run/snapd.socket",
    "/run/snapd-snap.socket",
    "/run/lxd-installer.socket",
    "/var/snap/lxd/common/lxd/unix.socket",
    "/var/lib/lxd/unix.socket",
    "/var/lib/incus/unix.socket",
];

pub fn isolate(host: &Host, request: &Request<'_>, plan: &mut Plan) {
    let spec = &request.launch.spec;
    // Docker's 64 MiB would kill PyTorch's data loaders.
    let shm_bytes = spec.shm_bytes.unwrap_or(match spec.resources.get(MEM) {
        Scalar::ZERO => host.memory_mib << 19,
        limit => bytes_of(limit),
    });
    let new = |kind: &str, target: &str, options: &str| Mount::New {
        kind: kind.to_owned(),
        target: target.into(),
        options: options.to_owned(),
    };
    plan.mounts.extend([
        new("proc", "/proc", ""),
        new("devpts", "/dev/pts", "newinstance,ptmxmode=0666,mode=0600"),
        new("tmpfs", "/dev/shm", &format!("mode=1777,size={shm_bytes}")),
        new("mqueue", "/dev/mqueue", ""),
    ]);
    // Runtimes size their heaps and thread pools by what they find at the root.
    plan.mounts.extend(plan.cgroups.0.iter().map(|cgroup| Mount::Bind {
        source: cgroup.path.clone(),
        target: cgroup.mount_point.clone(),
    }));
    let elsewhere =
        host.cgroup_mount_points.iter().filter(|path| !path.starts_with("/sys")).cloned();
    plan.mounts
        .extend(READ_ONLY.map(PathBuf::from).into_iter().chain(elsewhere).map(Mount::ReadOnly));
    let hidden = HIDDEN.map(PathBuf::from).into_iter().chain(host.private.iter().cloned());
    plan.mounts.extend(hidden.map(Mount::Hide));
    plan.volumes = spec.volumes.clone();
    plan.volumes.sort_by_key(|volume| volume.target.as_path().components().count());
}
