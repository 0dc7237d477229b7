//! Finds the host driver's libraries, programs and data, which a task in an image needs.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::{Path, PathBuf},
};

use elf::{ElfStream, abi::DT_SONAME, endian::AnyEndian, file::Class};
use serde::{Deserialize, Serialize};

const PROGRAMS: [&str; 4] =
    ["nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"];
/// Debian keeps the MPS server in `sbin`. Its `/usr/bin/nvidia-smi` is a symlink that leads out of
/// `--driver-root`, so the real file's directory is listed too.
const PROGRAM_DIRS: [&str; 5] =
    ["usr/bin", "usr/sbin", "usr/lib/nvidia/current", "usr/local/nvidia/bin", "usr/local/bin"];
const SOCKETS: [&str; 2] = ["run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket"];
/// The one compute library whose name does not end with the driver's version.
const UNVERSIONED_LIBRARY: &str = "libnvidia-nvvm70.so.";
/// The weights of OptiX's denoiser.
const OPTIX_DATA: &str = "nvoptix.bin";
const OPTIX_DIR: &str = "usr/share/nvidia";

/// Where the host's driver is installed. It is stored in a plan, so its field names are a format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Driver {
    pub root: PathBuf,
    /// The directory of `--nvml-lib`, which is searched first.
    #[serde(rename = "own_folder")]
    pub nvml_dir: Option<PathBuf>,
    pub version: Option<String>,
    /// CUDA's forward compatibility fails on consumer GPUs, with error 804.
    #[serde(default)]
    pub has_consumer_gpus: bool,
}

pub struct Library {
    pub path: PathBuf,
    pub name: String,
    /// The other names by which programs load it, such as its SONAME.
    pub aliases: Vec<String>,
}

/// The directories that a loader searches by default: Debian's, Red Hat's, and the plain one.
pub fn system_library_dirs() -> [String; 3] {
    [format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH), "usr/lib64".into(), "usr/lib".into()]
}

pub fn is_consumer_model(model: &str) -> bool {
    ["GeForce", "TITAN"].iter().any(|brand| model.contains(brand))
}

impl Driver {
    /// Every 64-bit library whose name ends with the driver's version, and `libnvidia-nvvm70`.
    pub fn libraries(&self) -> io::Result<Vec<Library>> {
        let version = self
            .version
            .as_ref()
            .ok_or_else(|| io::Error::other("NVML does not say which version it is"))?;
        let suffix = format!(".so.{version}");
        let mut found = BTreeMap::new();
        for dir in self.library_dirs() {
            for (name, path) in libraries_in(&dir, &suffix) {
                let Some(mut elf) = open_elf64(&path) else { continue };
                let mut aliases = Vec::from_iter(soname(&mut elf));
                if name.starts_with("libcuda.so") {
                    // A linker that is given `-lcuda` looks for this name.
                    aliases.push("libcuda.so".to_owned());
                }
                aliases.retain(|alias| *alias != name);
                // The first directory that has a name wins.
                found.entry(name.clone()).or_insert(Library { path, name, aliases });
            }
        }
        if found.is_empty() {
            return Err(io::Error::other(format!(
                "no library's name ends with {suffix} under {}\n  \
                 help: point the agent's --driver-root at the driver",
                self.root.display()
            )));
        }
        Ok(found.into_values().collect())
    }

    fn library_dirs(&self) -> Vec<PathBuf> {
        let system = system_library_dirs().map(|dir| self.root.join(dir));
        // Debian has a directory for each series of drivers, such as `current` and `tesla-535`.
        let series = entries(&system[0].join("nvidia")).map(|(_, path)| path);
        let others = series.chain([self.root.join("usr/local/nvidia/lib64")]);
        self.nvml_dir.iter().cloned().chain(system).chain(others).collect()
    }

    /// The driver's programs, firmware, sockets and data, as pairs of a path on the host and a path
    /// in an image.
    pub fn other_files(&self, libraries: &[Library]) -> Vec<(PathBuf, PathBuf)> {
        let version = self.version.as_deref().unwrap_or("none");
        let firmware_dir = PathBuf::from(format!("lib/firmware/nvidia/{version}"));
        let firmware =
            entries(&self.root.join(&firmware_dir)).map(|(name, _)| firmware_dir.join(name));
        let optix_data = self.optix_data(libraries);

        let mut files = Vec::new();
        for name in PROGRAMS {
            if let Some(source) = self.find_program(name) {
                files.push((source, Path::new("/usr/bin").join(name)));
            }
        }
        for path in firmware.chain(SOCKETS.map(PathBuf::from)) {
            let source = self.root.join(&path);
            if source.exists() {
                files.push((source, Path::new("/").join(path)));
            }
        }
        files.extend(optix_data);
        files
    }

    fn find_program(&self, name: &str) -> Option<PathBuf> {
        let usual_dirs = PROGRAM_DIRS.map(|dir| self.root.join(dir));
        self.nvml_dir
            .iter()
            .chain(&usual_dirs)
            .map(|dir| dir.join(name))
            .find(|path| path.is_file())
    }

    /// Debian keeps OptiX's data beside the library, and others keep it in `OPTIX_DIR`.
    fn optix_data(&self, libraries: &[Library]) -> Option<(PathBuf, PathBuf)> {
        let optix = libraries.iter().find(|library| library.name.starts_with("libnvoptix.so"))?;
        let usual = Path::new(OPTIX_DIR).join(OPTIX_DATA);
        let sources = [optix.path.with_file_name(OPTIX_DATA), self.root.join(&usual)];
        let source = sources.into_iter().find(|path| path.is_file())?;
        Some((source, Path::new("/").join(usual)))
    }
}

/// The driver's libraries in `dir`. Empty unless one ends with `suffix`, since the directory may
/// belong to another version of the driver.
fn libraries_in(dir: &Path, suffix: &str) -> Vec<(String, PathBuf)> {
    let is_wanted = |name: &str| name.ends_with(suffix) || name.starts_with(UNVERSIONED_LIBRARY);
    let found: Vec<_> = entries(dir).filter(|(name, _)| is_wanted(name)).collect();
    if found.iter().any(|(name, _)| name.ends_with(suffix)) { found } else { Vec::new() }
}

/// The name and path of each entry. Errors are ignored: most directories that we try do not exist.
fn entries(dir: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// `None` unless `path` is a 64-bit ELF file.
fn open_elf64(path: &Path) -> Option<ElfStream<AnyEndian, File>> {
    let elf = ElfStream::open_stream(File::open(path).ok()?).ok()?;
    (elf.ehdr.class == Class::ELF64).then_some(elf)
}

fn soname(elf: &mut ElfStream<AnyEndian, File>) -> Option<String> {
    let dynamic = elf.dynamic().ok()??;
    let offset = dynamic.iter().find(|entry| entry.d_tag == DT_SONAME)?.d_val();
    let header = *elf.section_header_by_name(".dynstr").ok()??;
    let strings = elf.section_data_as_strtab(&header).ok()?;
    Some(strings.get(offset as usize).ok()?.to_owned())
}
