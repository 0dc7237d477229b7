//! The files of the host's driver, which a task in an image needs.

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
/// Debian keeps the MPS server in `sbin`, and `nvidia-smi` behind links that lead out of a root.
const PROGRAM_FOLDERS: [&str; 5] =
    ["usr/bin", "usr/sbin", "usr/lib/nvidia/current", "usr/local/nvidia/bin", "usr/local/bin"];
const SOCKETS: [&str; 2] = ["run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket"];
/// The one compute library whose name does not end with the driver's version.
const UNVERSIONED_LIBRARY: &str = "libnvidia-nvvm70.so.";
/// The weights of OptiX's denoiser.
const OPTIX_DATA: &str = "nvoptix.bin";
const OPTIX_FOLDER: &str = "usr/share/nvidia";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Driver {
    pub root: PathBuf,
    /// That of `--nvml-lib`.
    pub own_folder: Option<PathBuf>,
    pub version: Option<String>,
    /// CUDA's forward compatibility refuses these, with error 804.
    #[serde(default)]
    pub has_consumer_gpus: bool,
}

pub struct Library {
    pub path: PathBuf,
    pub name: String,
    /// The other names by which programs ask for it.
    pub aliases: Vec<String>,
}

/// Those that a loader searches unasked, by distribution: Debian's, Red Hat's, and any other's.
pub fn system_library_folders() -> [String; 3] {
    [format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH), "usr/lib64".into(), "usr/lib".into()]
}

pub fn is_consumer_model(model: &str) -> bool {
    ["GeForce", "TITAN"].iter().any(|brand| model.contains(brand))
}

impl Driver {
    /// Every one whose name ends with the driver's version, and `libnvidia-nvvm70`.
    pub fn libraries(&self) -> io::Result<Vec<Library>> {
        let version = self
            .version
            .as_ref()
            .ok_or_else(|| io::Error::other("NVML does not say which version it is"))?;
        let suffix = format!(".so.{version}");
        let mut found = BTreeMap::new();
        for folder in self.library_folders() {
            for (name, path) in libraries_in(&folder, &suffix) {
                if let Some(soname) = soname_of(&path).filter(|_| !found.contains_key(&name)) {
                    // Linkers ask for this one.
                    let bare = name.starts_with("libcuda.so").then(|| "libcuda.so".to_owned());
                    let aliases =
                        soname.into_iter().chain(bare).filter(|alias| *alias != name).collect();
                    found.insert(name.clone(), Library { path, name, aliases });
                }
            }
        }
        match found.is_empty() {
            false => Ok(found.into_values().collect()),
            true => Err(io::Error::other(format!(
                "no library's name ends with {suffix} under {}\n  help: point the agent's --driver-root at the driver",
                self.root.display()
            ))),
        }
    }

    fn library_folders(&self) -> Vec<PathBuf> {
        let system = system_library_folders().map(|folder| self.root.join(folder));
        // Debian has one for each series of drivers, such as `current` and `tesla-535`.
        let series = entries(&system[0].join("nvidia")).map(|(_, path)| path);
        let others = series.chain([self.root.join("usr/local/nvidia/lib64")]);
        self.own_folder.iter().cloned().chain(system).chain(others).collect()
    }

    /// Programs, data and sockets: where each is, and where it belongs in an image.
    pub fn other_files(&self, libraries: &[Library]) -> Vec<(PathBuf, PathBuf)> {
        let folders = PROGRAM_FOLDERS.map(|folder| self.root.join(folder));
        let programs = PROGRAMS.into_iter().filter_map(|name| {
            let mut places = self.own_folder.iter().chain(&folders).map(|folder| folder.join(name));
            Some((places.find(|path| path.is_file())?, Path::new("/usr/bin").join(name)))
        });
        let firmware = PathBuf::from(format!(
            "lib/firmware/nvidia/{}",
            self.version.as_deref().unwrap_or("none")
        ));
        let firmware = entries(&self.root.join(&firmware)).map(|(name, _)| firmware.join(name));
        let in_place = firmware
            .chain(SOCKETS.map(PathBuf::from))
            .map(|path| (self.root.join(&path), Path::new("/").join(path)));
        let in_place = in_place.filter(|(source, _)| source.exists());
        programs.chain(in_place).chain(self.optix_data(libraries)).collect()
    }

    /// Debian keeps it beside the library.
    fn optix_data(&self, libraries: &[Library]) -> Option<(PathBuf, PathBuf)> {
        let optix = libraries.iter().find(|library| library.name.starts_with("libnvoptix.so"))?;
        let usual = Path::new(OPTIX_FOLDER).join(OPTIX_DATA);
        let sources = [optix.path.with_file_name(OPTIX_DATA), self.root.join(&usual)];
        let source = sources.into_iter().find(|path| path.is_file())?;
        Some((source, Path::new("/").join(usual)))
    }
}

/// None, unless one has `suffix`: the folder may be that of another version of the driver.
fn libraries_in(folder: &Path, suffix: &str) -> Vec<(String, PathBuf)> {
    let is_wanted = |name: &str| name.ends_with(suffix) || name.starts_with(UNVERSIONED_LIBRARY);
    let found: Vec<_> = entries(folder).filter(|(name, _)| is_wanted(name)).collect();
    if found.iter().any(|(name, _)| name.ends_with(suffix)) { found } else { Vec::new() }
}

/// Most of the folders that are tried do not exist.
fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// `None` unless it is a 64-bit library.
fn soname_of(path: &Path) -> Option<Option<String>> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    (elf.ehdr.class == Class::ELF64).then(|| {
        let offset = elf.dynamic().ok()??.iter().find(|entry| entry.d_tag == DT_SONAME)?.d_val();
        let strings = *elf.section_header_by_name(".dynstr").ok()??;
        Some(elf.section_data_as_strtab(&strings).ok()?.get(offset as usize).ok()?.to_owned())
    })
}
