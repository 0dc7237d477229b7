//! Builds container images with umoci, and runs a registry to push them to.

use std::{fs, path::Path};

use tar::{Builder, EntryType, Header};

use super::{CommandExt, Daemon, ROOT, Sandbox};

pub const REGISTRY: &str = "127.0.0.1:5000";

/// Builds a layer's tar archive. Paths are written exactly as given, so a test can include bad
/// ones.
pub struct Layer(Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// A layer with BusyBox and this host's C library.
    pub fn base() -> Self {
        let dirs = ["bin", "etc", "usr", "usr/bin", "usr/lib", "usr/lib/x86_64-linux-gnu", "lib64"];
        let mut layer = dirs.into_iter().fold(Self::new(), Self::dir).link("lib", "usr/lib");
        for path in
            ["bin/busybox", "lib64/ld-linux-x86-64.so.2", "usr/lib/x86_64-linux-gnu/libc.so.6"]
        {
            layer = layer.file(path, 0o755, fs::read(Path::new("/").join(path)).unwrap());
        }
        let applets =
            ["sh", "cat", "echo", "env", "id", "ls", "pwd", "sleep", "stty", "touch", "true"];
        applets.into_iter().fold(layer, |layer, name| layer.link(&format!("bin/{name}"), "busybox"))
    }

    /// A layer with everything in `folder`, with its owners and modes.
    pub fn of_folder(folder: &Path) -> Self {
        let mut layer = Self::new();
        layer.0.follow_symlinks(false);
        layer.0.append_dir_all("", folder).unwrap();
        layer
    }

    /// Adds a file of random bytes, which keeps its size when the layer is compressed.
    pub fn noise(self, path: &str, bytes: usize) -> Self {
        let mut noise = vec![0; bytes];
        fastrand::Rng::with_seed(bytes as u64).fill(&mut noise);
        self.file(path, 0o644, noise)
    }

    pub fn file(self, path: &str, mode: u32, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref(), |header| header.set_mode(mode))
    }

    pub fn dir(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, b"", |_| {})
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, b"", |header| {
            header.set_link_name_literal(target).unwrap()
        })
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, b"", |header| {
            header.set_link_name_literal(target).unwrap()
        })
    }

    /// Sets extended attributes for the next entry.
    pub fn attributes(mut self, all: &[(&str, &[u8])]) -> Self {
        let all: Vec<_> =
            all.iter().map(|(name, value)| (format!("SCHILY.xattr.{name}"), *value)).collect();
        self.0
            .append_pax_extensions(all.iter().map(|(key, value)| (key.as_str(), *value)))
            .unwrap();
        self
    }

    /// Adds an entry that belongs to root and has mode 755, unless `change` alters its header.
    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        content: &[u8],
        change: impl FnOnce(&mut Header),
    ) -> Self {
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_000_000_000);
        change(&mut header);
        header.set_cksum();
        self.0.append(&header, content).unwrap();
        self
    }
}

impl Sandbox {
    /// Makes `oci:images:TAG`, which anyone may read. `config` is flags for `umoci config`.
    #[track_caller]
    pub fn make_image(&self, tag: &str, config: &str, layers: impl IntoIterator<Item = Layer>) {
        let mut script = format!(
            "set -e; [ -d images ] || umoci init --layout images; umoci new --image images:{tag}"
        );
        for (index, layer) in layers.into_iter().enumerate() {
            fs::write(self.path(&format!("{index}.tar")), layer.0.into_inner().unwrap()).unwrap();
            script +=
                &format!("; umoci raw add-layer --image images:{tag} {index}.tar; rm {index}.tar");
        }
        script += &format!("; umoci config --image images:{tag} {config}; chmod -R a+rX images");
        self.shell(ROOT, &script).succeeds();
    }

    /// Starts a registry at [`REGISTRY`]. The port is fixed, so the test needs its own `Network`.
    /// `login` is the name and password that the registry then requires.
    pub fn registry(&self, login: Option<(&str, &str)>) -> Daemon {
        let mut config = format!(
            "version: 0.1\nhttp: {{addr: '{REGISTRY}'}}\nstorage: {{filesystem: {{rootdirectory: registry}}}}\n"
        );
        if let Some((name, password)) = login {
            self.shell(ROOT, &format!("htpasswd -Bbc htpasswd {name} {password}")).succeeds();
            config += "auth: {htpasswd: {realm: test, path: htpasswd}}\n";
        }
        self.write("registry.yaml", &config);
        let mut command = self.command(ROOT, "docker-registry");
        Daemon::spawn(command.args(["serve", "registry.yaml"])).foreign().ready("listening on")
    }

    /// Copies `oci:images:TAG` to the registry as `name`. `flags` are for `skopeo copy`.
    #[track_caller]
    pub fn push(&self, tag: &str, name: &str, flags: &str) {
        // The tmpfs keeps skopeo from leaving its caches on the host.
        let copy = format!(
            "mount -t tmpfs none /var/lib && skopeo copy -q --dest-tls-verify=false {flags} oci:images:{tag} docker://{REGISTRY}/{name}"
        );
        self.command(ROOT, "unshare").args(["-m", "sh", "-c", &copy]).succeeds();
    }

    /// How many unpacked layers an agent's image cache has, and how many entries are in its scratch
    /// directory.
    pub fn count_layers_and_scratch(&self, cache: &str) -> (usize, usize) {
        let entries = |name: &str| fs::read_dir(self.path(cache).join(name)).unwrap().flatten();
        let has_files = |layer: &fs::DirEntry| layer.path().join("files").exists();
        (entries("layers").filter(has_files).count(), entries("scratch").count())
    }
}
