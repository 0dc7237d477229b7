//! Builds the files of an image or of a host's driver, with this host's glibc.

use crate::support::{CommandExt, Layer, ROOT, Sandbox};

pub const SYSTEM: &str = "usr/lib/x86_64-linux-gnu";
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/integration/cuda_images");

/// A directory in the sandbox, which becomes the root of an image or of a driver.
pub struct Tree<'a> {
    s: &'a Sandbox,
    name: &'a str,
}

impl<'a> Tree<'a> {
    pub fn new(s: &'a Sandbox, name: &'a str) -> Self {
        std::fs::create_dir_all(s.path(name)).unwrap();
        Self { s, name }
    }

    /// A tree with the layout of NVIDIA's CUDA images, with `ldconfig` and the program `load`.
    pub fn cuda_image(s: &'a Sandbox, name: &'a str) -> Self {
        let tree = Self::new(s, name);
        tree.run(&format!(
            "mkdir -p {SYSTEM} usr/bin sbin etc/alternatives etc/ld.so.conf.d usr/local/cuda-12.4/lib64
             ln -s usr/lib lib
             ln -s /etc/alternatives/cuda usr/local/cuda
             ln -s /usr/local/cuda-12.4 etc/alternatives/cuda
             for name in c.so.6 m.so.6 dl.so.2 pthread.so.0 rt.so.1; do cp /{SYSTEM}/lib$name {SYSTEM}; done
             cp /sbin/ldconfig sbin
             cc {SOURCES}/load.c -o usr/bin/load
             echo 'include /etc/ld.so.conf.d/*.conf' >etc/ld.so.conf
             echo /usr/local/cuda/lib64 >etc/ld.so.conf.d/000_cuda.conf
             echo /usr/local/nvidia/lib64 >etc/ld.so.conf.d/nvidia.conf"
        ));
        tree.library(
            "usr/local/cuda-12.4/lib64/libcudart.so.12.4.127",
            "libcudart.so.12",
            "cudart",
        );
        tree
    }

    #[track_caller]
    pub fn run(&self, script: &str) {
        self.s.shell(ROOT, &format!("set -e; cd {}; {script}", self.name)).succeeds();
    }

    /// Makes a library that prints `label` when it is loaded, and its SONAME link.
    pub fn library(&self, path: &str, soname: &str, label: &str) {
        self.library_with(path, soname, label, "");
    }

    pub fn library_with(&self, path: &str, soname: &str, label: &str, cc_flags: &str) {
        let (folder, name) = path.rsplit_once('/').unwrap();
        self.run(&format!(
            "mkdir -p {folder}; cd {folder}
             cc {SOURCES}/library.c -shared -fPIC -Wl,-soname,{soname} -DLABEL='\"{label}\"' {cc_flags} -o {name}
             [ {name} = {soname} ] || ln -sf {name} {soname}"
        ));
    }

    /// Runs `ldconfig` in the tree, as a step of an image's build would.
    pub fn ldconfig(&self, arguments: &str) {
        self.run(&format!("chroot . /sbin/ldconfig {arguments}"));
    }

    /// Makes `oci:images:TAG` of what the folder now holds.
    pub fn commit(&self, tag: &str) {
        let config = "--config.env LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64";
        self.s.make_image(tag, config, [Layer::base(), Layer::of_folder(&self.s.path(self.name))]);
    }
}
