//! The task's mounts: the host's files, without those that would let it escape its isolation.

use super::{Host, Request};
use crate::{
    containerizer::{Plan, plan::Mount},
    model::{MEM, Scalar, units::bytes_of},
};

const READ_ONLY: [&str; 5] = ["/sys", "/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"];

/// Through these sockets a task could ask a daemon to start a process outside its container.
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
    // The default is the memory limit, or half the host's memory. Docker's 64 MiB would crash
    // PyTorch's data loaders.
    let shm_bytes = spec.shm_bytes.unwrap_or(match spec.resources.get(MEM) {
        Scalar::ZERO => (host.memory_mib << 20) / 2,
        limit => bytes_of(limit),
    });
    let new = |kind: &str, target: &str, options: &str| Mount::New {
        kind: kind.to_owned(),
        target: target.into(),
        options: options.to_owned(),
    };
    plan.mounts.extend([
        new("proc", "/proc", ""),
        // `sshd` expects terminals to belong to the group `tty`.
        new("devpts", "/dev/pts", "newinstance,ptmxmode=0666,gid=5,mode=0620"),
        new("tmpfs", "/dev/shm", &format!("mode=1777,size={shm_bytes}")),
        new("mqueue", "/dev/mqueue", ""),
    ]);
    // Show the task's own cgroup as the root of each hierarchy. Language runtimes size their heaps
    // and thread pools by the limits that they find there.
    plan.mounts.extend(plan.cgroups.0.iter().map(|cgroup| Mount::Bind {
        source: cgroup.path.clone(),
        target: cgroup.mount_point.clone(),
    }));
    // The kernel lets a user namespace mount a new /proc only if no part of this one is covered.
    // A nested task is never root's, and so cannot write there anyway.
    let read_only =
        READ_ONLY.into_iter().filter(|path| !(spec.nested && path.starts_with("/proc/")));
    plan.mounts.extend(read_only.map(|path| Mount::ReadOnly(path.into())));
    let cgroups_outside_sys =
        host.cgroup_mount_points.iter().filter(|path| !path.starts_with("/sys"));
    plan.mounts.extend(cgroups_outside_sys.cloned().map(Mount::ReadOnly));
    plan.mounts.extend(HIDDEN.map(|path| Mount::Hide(path.into())));
    plan.mounts.extend(host.hidden_dirs.iter().cloned().map(Mount::Hide));
    // A volume must be mounted before those inside it.
    plan.volumes = spec.volumes.clone();
    plan.volumes.sort_by_key(|volume| volume.target.as_path().components().count());
}
