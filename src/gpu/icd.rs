//! The files by which the loaders of EGL, Vulkan and OpenCL find the driver's libraries. Khronos
//! calls each such library an installable client driver, or ICD.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Driver, Library};

const EGL_LIBRARY: &str = "libEGL_nvidia.so.0";
const OPENCL_LIBRARY: &str = "libnvidia-opencl.so.1";
/// NVIDIA's installer uses the first, distributions the second, and some clouds the third.
const VULKAN_DIRS: [&str; 3] = ["etc/vulkan", "usr/share/vulkan", "usr/local/nvidia/vulkan"];

pub struct IcdFile {
    /// The paths where a loader looks for the file, the usual one first.
    pub paths: Vec<PathBuf>,
    pub text: String,
}

impl Driver {
    /// The ICD files for an image. Those of EGL and OpenCL are generated: they only name a library,
    /// and a host that does not use them may lack them.
    pub fn icd_files(&self, libraries: &[Library]) -> Vec<IcdFile> {
        let has = |soname: &str| {
            libraries.iter().flat_map(|library| &library.aliases).any(|alias| alias == soname)
        };
        let mut files = Vec::new();
        if has(EGL_LIBRARY) {
            let manifest = serde_json::json!({
                "file_format_version": "1.0.0",
                "ICD": {"library_path": EGL_LIBRARY},
            });
            let paths = ["/usr/share", "/etc"]
                .map(|dir| Path::new(dir).join("glvnd/egl_vendor.d/10_nvidia.json"));
            files.push(IcdFile { paths: paths.into(), text: format!("{manifest:#}\n") });
        }
        if has(OPENCL_LIBRARY) {
            let paths = vec!["/etc/OpenCL/vendors/nvidia.icd".into()];
            files.push(IcdFile { paths, text: format!("{OPENCL_LIBRARY}\n") });
        }
        if has("libGLX_nvidia.so.0") || has(EGL_LIBRARY) {
            files.extend(self.vulkan_file("icd.d/nvidia_icd"));
            files.extend(self.vulkan_file("implicit_layer.d/nvidia_layers"));
        }
        files
    }

    /// A Vulkan manifest is copied from the host, since it states the driver's Vulkan version.
    fn vulkan_file(&self, stem: &str) -> Option<IcdFile> {
        // RPM packages put the architecture in the name.
        let names = [format!("{stem}.json"), format!("{stem}.{}.json", std::env::consts::ARCH)];
        let paths: Vec<PathBuf> = VULKAN_DIRS
            .iter()
            .flat_map(|dir| names.iter().map(move |name| Path::new(dir).join(name)))
            .collect();
        let read = |path| serde_json::from_slice(&std::fs::read(self.root.join(path)).ok()?).ok();
        let mut manifest = paths.iter().find_map(read)?;
        strip_library_dirs(&mut manifest);
        let paths = paths.iter().map(|path| Path::new("/").join(path)).collect();
        Some(IcdFile { paths, text: format!("{manifest:#}\n") })
    }
}

/// Reduces each `library_path` to its file name, since the host's directory is not in the image.
fn strip_library_dirs(manifest: &mut Value) {
    match manifest {
        Value::Array(items) => items.iter_mut().for_each(strip_library_dirs),
        Value::Object(fields) => {
            if let Some(Value::String(path)) = fields.get_mut("library_path")
                && let Some((_, name)) = path.rsplit_once('/')
            {
                *path = name.to_owned();
            }
            fields.values_mut().for_each(strip_library_dirs);
        }
        _ => {}
    }
}
