//! Installs the stand-in for NVML (`driver/nvml.c`), with an `nvidia-smi` and device nodes.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use tempfile::TempDir;

use super::{CommandExt, ROOT, Sandbox};

/// Each GPU's device minor and UUID, by index. No minor equals its index, which catches code that
/// confuses the two. They often differ on real hosts too.
pub const GPUS: [(u32, &str); 4] = [
    (2, "GPU-aaaaaaaa-0000-0000-0000-000000000000"),
    (0, "GPU-bbbbbbbb-0000-0000-0000-000000000000"),
    (3, "GPU-cccccccc-0000-0000-0000-000000000000"),
    (1, "GPU-dddddddd-0000-0000-0000-000000000000"),
];

const LIBRARY: &str = "libnvidia-ml.so.1";
const VERSIONED_LIBRARY: &str = "libnvidia-ml.so.550.54.15";

pub fn has_real_driver() -> bool {
    Path::new("/dev/nvidiactl").exists()
}

/// Compiles the stand-ins, and puts them and `berth` in a directory that every user can read.
pub fn build_tools() -> TempDir {
    let open_to_all = Permissions::from_mode(0o755);
    rustix::process::umask(Mode::from(0o022));
    let dir = tempfile::Builder::new()
        .prefix("berth-test-")
        .permissions(open_to_all.clone())
        .tempdir()
        .unwrap();
    fs::create_dir(dir.path().join("bin")).unwrap();
    fs::copy(env!("CARGO_BIN_EXE_berth"), dir.path().join("bin/berth")).unwrap();
    fs::set_permissions(dir.path().join("bin/berth"), open_to_all).unwrap();
    match std::env::var_os("BERTH_TEST_HOST") {
        // The test host has no compiler.
        Some(job) => Command::new("cp")
            .arg("-rT")
            .args([&Path::new(&job).join("driver"), dir.path()])
            .succeeds(),
        None => Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/integration/driver/build"))
            .arg(dir.path())
            .succeeds(),
    };
    dir
}

/// Sets up the stand-in and its four GPUs in `home`.
pub fn install(tools: &Path, home: &Path) {
    fs::create_dir_all(home.join("dev/infiniband")).unwrap();
    fs::copy(tools.join("nvidia-smi"), home.join("nvidia-smi")).unwrap();
    fs::copy(tools.join(LIBRARY), home.join(VERSIONED_LIBRARY)).unwrap();
    std::os::unix::fs::symlink(VERSIONED_LIBRARY, home.join(LIBRARY)).unwrap();
    fs::write(home.join("gpus"), GPUS.map(|(minor, uuid)| format!("{minor} {uuid}\n")).concat())
        .unwrap();
    let gpus = GPUS.map(|(minor, _)| (format!("nvidia{minor}"), 121, minor));
    let others =
        [("nvidiactl", 121, 255), ("nvidia-uvm", 122, 0), ("infiniband/uverbs0", 123, 192)];
    for (name, major, minor) in
        gpus.into_iter().chain(others.map(|(name, a, b)| (name.to_owned(), a, b)))
    {
        make_node(&home.join("dev").join(name), major, minor);
    }
    // Real hosts have this directory. Its name begins with "nvidia" although it is no device.
    fs::create_dir(home.join("dev/nvidia-caps")).unwrap();
}

pub fn make_node(path: &Path, major: u32, minor: u32) {
    mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor)).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap();
}

impl Sandbox {
    /// Sets what the stand-in reports about the GPU with that index. It atomically replaces the
    /// file `MINOR.WHAT`. The top of `driver/nvml.c` and of `driver/kernel.c` lists those files.
    pub fn tell_driver(&self, index: usize, what: &str, text: &str) {
        self.write("driver/draft", text);
        let file = self.path(&format!("driver/{}.{what}", GPUS[index].0));
        fs::rename(self.path("driver/draft"), file).unwrap();
    }

    /// Installs a shell script as `nvidia-modprobe`, for an agent with `--driver-root driver`. The
    /// script runs in the directory of the device nodes.
    pub fn install_modprobe(&self, script: &str) {
        let script = format!("#!/bin/sh\ncd {} && {script}\n", self.path("driver/dev").display());
        self.write("driver/draft", &script);
        self.shell(ROOT, "install -D driver/draft driver/usr/bin/nvidia-modprobe").succeeds();
    }
}
