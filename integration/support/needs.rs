//! What a test needs of the host. The upper-case words that begin its name say that, as in
//! `ROOT_CGROUPS_ETCD_`.

use std::{
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Test, cgroups};

/// Why the test cannot run on this host. `None` if it can.
pub fn first_unmet(test: &Test) -> Option<String> {
    let words = test.name.split('_').take_while(|word| *word == word.to_uppercase());
    words
        .chain(test.device_control)
        .chain(test.nvidia)
        .find_map(unmet)
        .map(|what| format!("needs {what}"))
}

/// Describes the need if this host does not meet it.
fn unmet(need: &str) -> Option<&'static str> {
    let (is_met, what) = match need {
        "ROOT" => (nix::unistd::geteuid().is_root(), "root"),
        "CGROUPS" => (cgroups::are_writable(), "a writable cgroup tree"),
        // These tests use the stand-in driver on a host that has no real one.
        "NVIDIA" | "GPU" => return None,
        "DEBUG" => (cfg!(debug_assertions), "a debug build, which has the crash points"),
        "USERNS" => {
            let made = Command::new("unshare").args(["-Ur", "true"]).uid(super::ANA).output();
            (made.is_ok_and(|made| made.status.success()), "user namespaces for ordinary users")
        }
        "PYTHON" => (are_installed(&["python3"]), "/usr/bin/python3"),
        "GRPCIO" => {
            (grpc_python().is_some(), "grpcio and grpcio-tools, which scripts/test installs")
        }
        "SUBMITIT" => (python_with("submitit").is_some(), "submitit, which scripts/test installs"),
        "v1" => (cgroups::own_directory("devices").is_some(), "the v1 devices controller"),
        "TESTHOST" => {
            (std::env::var_os("BERTH_TEST_HOST").is_some(), "the host that scripts/test-host boots")
        }
        "NETNS" => {
            let script = "ip link add name hub type bridge && ip link add name a0 type veth peer name a1 && nft add table inet t";
            let made = Command::new("unshare").args(["-n", "sh", "-c", script]).output();
            (
                made.is_ok_and(|made| made.status.success()),
                "network namespaces, iproute2 and nftables",
            )
        }
        "ETCD" => (are_installed(&["etcd", "etcdctl"]), "etcd-server and etcd-client"),
        "ETCD35" => (unpacked("etcd-3.5").exists(), "etcd 3.5, which scripts/test unpacks"),
        "RELEASE" => (released_binary().exists(), "the release, which scripts/test-release builds"),
        "CC" => (are_installed(&["cc"]), "a C compiler"),
        "LOADERS" => (unpacked("loaders").exists(), "the ICD loaders, which scripts/test unpacks"),
        "EXTRAS" => (
            unpacked("nvidia-extras").exists(),
            "NVIDIA's MPS and ICD files, which scripts/test unpacks",
        ),
        "IMAGES" => (are_installed(&["umoci", "busybox"]), "umoci and busybox-static"),
        "REGISTRY" => (
            are_installed(&["docker-registry", "skopeo", "htpasswd"]),
            "docker-registry, skopeo and apache2-utils",
        ),
        "PROMTOOL" => (are_installed(&["promtool"]), "promtool"),
        "CHROMIUM" => (are_installed(&["chromium"]), "chromium"),
        "535" | "550" => (
            super::nvidia::packages("535").exists() && super::nvidia::packages("550").exists(),
            "NVIDIA's libraries, which scripts/test-packages unpacks",
        ),
        "HOSTPIDS" => (
            Path::new("/proc/self/ns/pid").read_link().unwrap() == Path::new("pid:[4026531836]"),
            "the host's PID namespace",
        ),
        "SMP" => {
            (std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1), "two CPUs")
        }
        "MPI" => (are_installed(&["mpirun", "mpicc"]), "openmpi-bin and libopenmpi-dev"),
        "BWRAP" => (are_installed(&["bwrap"]), "bubblewrap"),
        "BINDFS" => (are_installed(&["bindfs"]), "bindfs"),
        "FAKETIME" => (Path::new(super::clock::LIBRARY).exists(), "libfaketime"),
        "FUSE" => (Path::new("/sys/module/fuse").exists(), "a kernel with FUSE"),
        "SSH" => (
            are_installed(&["ssh", "scp"]) && unpacked("ssh").exists(),
            "openssh-client, and the sshd and rsync that scripts/test unpacks",
        ),
        "STRACE" => (are_installed(&["strace"]), "strace"),
        "ebpf" | "UNIFIED" => (cgroups::own_directory("").is_some(), "cgroup v2"),
        unknown => panic!("a test's name begins with {unknown}, which is not a known need"),
    };
    (!is_met).then_some(what)
}

fn are_installed(programs: &[&str]) -> bool {
    programs
        .iter()
        .all(|name| ["/usr/bin", "/bin"].iter().any(|dir| Path::new(dir).join(name).exists()))
}

/// A folder of Debian's packages that `scripts/test-packages` has unpacked.
pub fn unpacked(folder: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/packages").join(folder)
}

/// The `berth` of the release, which `scripts/test-release` builds from git history.
pub fn released_binary() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/ceba611/berth")
}

pub fn grpc_python() -> Option<PathBuf> {
    python_with("grpc, grpc_tools")
}

/// A Python that can import those modules.
pub fn python_with(modules: &str) -> Option<PathBuf> {
    let venv = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/venv/bin/python");
    [venv, "/usr/bin/python3".into()].into_iter().find(|python| {
        let imported = Command::new(python).args(["-c", &format!("import {modules}")]).output();
        imported.is_ok_and(|output| output.status.success())
    })
}
