//! Installs NVIDIA's real NVML and `nvidia-smi`, over the stand-in for the kernel driver
//! (`driver/kernel.c`).

use std::{
    fs,
    path::{Path, PathBuf},
};

use nix::mount::{MsFlags, mount};

use super::{GPUS, Sandbox, driver::make_node};

const LIBRARIES: &str = "driver/usr/lib/x86_64-linux-gnu";
const NVIDIA_MAJOR: u32 = 195;

/// Where `scripts/test-packages` has unpacked that series of NVIDIA's libraries.
pub fn packages(series: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("target/packages/nvidia-{series}/usr/lib"))
}

/// The variables that make a process load the stand-in and NVIDIA's library.
pub fn environment(s: &Sandbox) -> [(&'static str, PathBuf); 2] {
    [("LD_PRELOAD", s.path("driver/kernel.so")), ("LD_LIBRARY_PATH", s.path(LIBRARIES))]
}

/// NVML looks for device nodes only in /dev, and as root it creates them there. So the test gets a
/// private /dev, and a private /run for the claims on those nodes.
pub fn install(s: &Sandbox, tools: &Path, series: &str) {
    let write = |name: &str, text: &str| {
        let path = s.path("driver").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    write("proc/modules", "nvidia 1 0 - Live 0x0\n");
    write("proc/devices", "Character devices:\n122 nvidia-uvm\n195 nvidia\n195 nvidiactl\n");
    let parameters =
        "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n";
    write("proc/driver/nvidia/params", parameters);
    write("sys/module/nvidia/initstate", "live\n");
    write("255.held", "");
    write("version", &s.install_nvidia_packages(series));
    fs::copy(tools.join("kernel.so"), s.path("driver/kernel.so")).unwrap();

    let dev = s.path("driver/dev");
    fs::create_dir(&dev).unwrap();
    for (index, (minor, uuid)) in GPUS.into_iter().enumerate() {
        s.describe_in_procfs(index, uuid);
        write(&format!("{minor}.held"), "");
        make_node(&dev.join(format!("nvidia{minor}")), NVIDIA_MAJOR, minor);
    }
    let others = [
        ("nvidiactl", NVIDIA_MAJOR, 255),
        ("nvidia-uvm", 122, 0),
        ("null", 1, 3),
        ("urandom", 1, 9),
    ];
    for (name, major, minor) in others {
        make_node(&dev.join(name), major, minor);
    }
    mount(Some(&dev), "/dev", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    s.mount_tmpfs("/run", "mode=755");
    for (minor, _) in GPUS {
        s.make_gate(&format!("driver/{minor}.xids"));
    }
}

impl Sandbox {
    /// Replaces the library and `nvidia-smi`, as an upgrade does, and returns their version.
    pub fn install_nvidia_packages(&self, series: &str) -> String {
        const LIBRARY: &str = "libnvidia-ml.so.1";
        let from = packages(series).join("x86_64-linux-gnu/nvidia/current");
        let name = from.join(LIBRARY).read_link().unwrap();
        let libraries = self.path(LIBRARIES);
        let programs = self.path("driver/usr/bin");
        for folder in [&libraries, &programs] {
            fs::create_dir_all(folder).unwrap();
        }
        let old = libraries.join(LIBRARY).canonicalize();
        fs::copy(from.join(&name), libraries.join(&name)).unwrap();
        std::os::unix::fs::symlink(&name, libraries.join("draft")).unwrap();
        fs::rename(libraries.join("draft"), libraries.join(LIBRARY)).unwrap();
        if let Ok(old) = old {
            fs::remove_file(old).unwrap();
        }
        // Another process copies the program. If this one had it open for writing while another
        // test forked, executing it could fail with ETXTBSY.
        let mut install = std::process::Command::new("install");
        install.arg(packages(series).join("nvidia/current/nvidia-smi")).arg(programs);
        assert!(install.status().unwrap().success());
        name.to_str().unwrap().strip_prefix("libnvidia-ml.so.").unwrap().to_owned()
    }

    /// Writes the GPU's entry under `/proc/driver/nvidia/gpus`, in the stand-in's copy of procfs.
    pub fn describe_in_procfs(&self, index: usize, uuid: &str) {
        let bus = format!("0000:0{}:00.0", index + 1);
        let minor = GPUS[index].0;
        let folder = self.path("driver/proc/driver/nvidia/gpus").join(&bus);
        fs::create_dir_all(&folder).unwrap();
        let information = format!(
            "Model: \t\t NVIDIA H100 80GB HBM3\nIRQ:   \t\t 182\nGPU UUID: \t {uuid}\n\
             Bus Type: \t PCIe\nBus Location: \t {bus}\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
        );
        fs::write(folder.join("information"), information).unwrap();
    }
}
