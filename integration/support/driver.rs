//! The library stand-in for NVIDIA's driver: a library, `nvidia-smi`, and device nodes.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use tempfile::TempDir;

use super::{CommandExt, ROOT, Sandbox};

/// Minor and UUID, by index. As on real hosts, no minor equals its index.
pub const GPUS: [(u32, &str); 4] = [
    (2, "GPU-aaaaaaaa-0000-0000-0000-000000000000"),
    (0, "GPU-bbbbbbbb-0000-0000-0000-000000000000"),
    (3, "GPU-cccccccc-0000-0000-0000-000000000000"),
    (1, "GPU-dddddddd-0000-0000-0000-000000000000"),
];

const LIBRARY: &str = "libnvidia-ml.so.1";
const VERSIONED: &str = "libnvidia-ml.so.550.54.15";

pub fn has_real_driver() -> bool {
    Path::new("/dev/nvidiactl").exists()
}

/// Puts `berth` and the stand-in where every user can run them.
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

pub fn install(tools: &Path, home: &Path) {
    fs::create_dir_all(home.join("dev/infiniband")).unwrap();
    fs::copy(tools.join("nvidia-smi"), home.join("nvidia-smi")).unwrap();
    fs::copy(tools.join(LIBRARY), home.join(VERSIONED)).unwrap();
    std::os::unix::fs::symlink(VERSIONED, home.join(LIBRARY)).unwrap();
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
    // As on a real host, where this folder's name also begins with "nvidia".
    fs::create_dir(home.join("dev/nvidia-caps")).unwrap();
}

pub fn make_node(path: &Path, major: u32, minor: u32) {
    mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor)).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap();
}

impl Sandbox {
    /// Replaces one of the stand-in's files about the GPU with that index, in one step.
    pub fn tell_driver(&self, index: usize, what: &str, text: &str) {
        self.write("driver/draft", text);
        let file = self.path(&format!("driver/{}.{what}", GPUS[index].0));
        fs::rename(self.path("driver/draft"), file).unwrap();
    }

    /// For `--driver-root driver`. The script runs among the nodes.
    pub fn install_modprobe(&self, script: &str) {
        let script = format!("#!/bin/sh\ncd {} && {script}\n", self.path("driver/dev").display());
        self.write("driver/draft", &script);
        self.shell(ROOT, "install -D driver/draft driver/usr/bin/nvidia-modprobe").succeeds();
    }
}
