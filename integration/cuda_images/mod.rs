//! How programs in an image find the host's driver. glibc's loader and `ldconfig` are real, and so
//! are the loaders of EGL, Vulkan and OpenCL, and NVIDIA's MPS daemon. The libraries that they load
//! are stand-ins, which print a label when loaded.

mod tree;

use std::process::Command;

use self::tree::{SYSTEM, Tree};
use crate::support::{ANA, BEN, CommandExt, Daemon, ROOT, Sandbox, unpacked};

crate::tests![
    ROOT_CGROUPS_IMAGES_CC_LdconfigLeadsToTheHostsDriver,
    ROOT_CGROUPS_IMAGES_CC_TheLoaderCacheKeepsItsOtherEntriesInAnyFormat,
    ROOT_CGROUPS_IMAGES_CC_ALoaderCacheMayBeMissingOrDamaged,
    ROOT_CGROUPS_IMAGES_CC_StubsAndStaleDriversInAnImageAreNotLoaded,
    ROOT_CGROUPS_IMAGES_CC_ACompatLibraryIsUsedWhereItSuitsTheHost,
    ROOT_CGROUPS_IMAGES_CC_ACompatLibraryIsNotUsedOnGeForce,
    ROOT_CGROUPS_IMAGES_CC_LOADERS_EXTRAS_LoadersFindTheDriverInDebiansLayout,
    ROOT_CGROUPS_IMAGES_CC_LOADERS_EXTRAS_LoadersFindTheDriverInNvidiasLayout,
    ROOT_CGROUPS_IMAGES_CC_EXTRAS_EachTaskHasItsOwnMpsDaemon,
];

/// The driver version that the stand-in for NVML reports.
const VERSION: &str = "550.54.15";
const COMPAT: &str = "usr/local/cuda-12.4/compat";
const JIT: &str = "libnvidia-ptxjitcompiler.so";

/// Loads libcuda as Triton does, from where `ldconfig -p` first lists it, and then by its name,
/// with and without the image's LD_LIBRARY_PATH. Triton also links with the `libcuda.so` beside it.
const LOAD_LIBCUDA: &str = "
    set -e
    first=$(ldconfig -p | grep -m 1 -F libcuda.so.1 | sed 's/.* => //')
    load $first; load ${first%.1}; load libcuda.so.1; LD_LIBRARY_PATH= load libcuda.so.1";

fn up_with_driver(s: &Sandbox) -> Daemon {
    let host = Tree::new(s, "host");
    host.library(&format!("{SYSTEM}/libcuda.so.{VERSION}"), "libcuda.so.1", "host");
    host.library(&format!("{SYSTEM}/{JIT}.{VERSION}"), &format!("{JIT}.1"), "host");
    s.up("--driver-root host")
}

/// A task with one GPU that runs `script`. `image` is a tag, which more flags may follow.
fn task(s: &Sandbox, user: u32, image: &str, script: &str) -> Command {
    s.job(user, &format!("run --gpus 1 --image oci:images:{image}"), script)
}

/// Asserts that each way of loading libcuda gives the library with that label, also after the task
/// has run `ldconfig` itself.
#[track_caller]
fn assert_libcuda_is(s: &Sandbox, image: &str, label: &str) {
    let expected = format!("{label}\n").repeat(4);
    assert_eq!(task(s, ANA, image, LOAD_LIBCUDA).succeeds(), expected, "{image}");
    let again = format!("ldconfig; {LOAD_LIBCUDA}");
    assert_eq!(task(s, ROOT, image, &again).succeeds(), expected, "{image}, after ldconfig");
}

fn ROOT_CGROUPS_IMAGES_CC_LdconfigLeadsToTheHostsDriver(s: &Sandbox) {
    let image = Tree::cuda_image(s, "image");
    image.library(&format!("{COMPAT}/libcuda.so.535.104.05"), "libcuda.so.1", "compat");
    image.ldconfig("/usr/local/cuda/compat");
    image.commit("vllm");
    image.ldconfig("");
    image.commit("cuda");
    let _up = up_with_driver(s);
    assert_libcuda_is(s, "vllm", "host");
    assert_libcuda_is(s, "cuda", "host");
    // A task without GPUs has the image as it is.
    let listed =
        s.job(ANA, "run --image oci:images:vllm", "ldconfig -p | grep libcuda.so").succeeds();
    assert_eq!(listed, "\tlibcuda.so.1 (libc6,x86-64) => /usr/local/cuda/compat/libcuda.so.1\n");
}

fn ROOT_CGROUPS_IMAGES_CC_TheLoaderCacheKeepsItsOtherEntriesInAnyFormat(s: &Sandbox) {
    let image = Tree::cuda_image(s, "image");
    // Only the cache leads to these. They sort around the driver's, by letter and by number.
    let names = ["libcud.so.1", "libcuda.so.9", "libcuda.so.2000", "libcuda2.so", "libz.so.1"];
    for name in names {
        image.library(&format!("opt/lib/{name}"), name, name);
    }
    for format in ["old", "compat"] {
        image.ldconfig(&format!("--format {format} /opt/lib"));
        image.commit(format);
    }
    image.library("opt/lib/glibc-hwcaps/x86-64-v2/libz.so.1", "libz.so.1", "optimized");
    image.ldconfig("--format new /opt/lib");
    image.commit("new");
    let _up = up_with_driver(s);
    let script = format!(
        "set -e; for name in {} libcudart.so.12; do load $name; done; ldconfig -p | grep '=>' | grep -v /nvidia/",
        names.join(" ")
    );
    for format in ["old", "compat", "new"] {
        let untouched = s.job(ANA, &format!("run --image oci:images:{format}"), &script).succeeds();
        assert_eq!(untouched.contains("optimized"), format == "new");
        assert_eq!(task(s, ANA, format, &script).succeeds(), untouched);
        assert_libcuda_is(s, format, "host");
        // With the links in the system's folder gone, only the cache leads to the driver.
        let by_cache = format!("rm /{SYSTEM}/libcuda*; LD_LIBRARY_PATH= load libcuda.so.1");
        assert_eq!(task(s, ROOT, format, &by_cache).succeeds(), "host\n");
    }
}

fn ROOT_CGROUPS_IMAGES_CC_ALoaderCacheMayBeMissingOrDamaged(s: &Sandbox) {
    s.write("hosts-own", "kept");
    let image = Tree::cuda_image(s, "image");
    let caches = [
        ("missing", "true".to_owned()),
        ("cut", "head -c 70 /etc/ld.so.cache >etc/ld.so.cache".to_owned()),
        ("fifo", "mkfifo etc/ld.so.cache".to_owned()),
        ("link", format!("ln -s {} etc/ld.so.cache", s.path("hosts-own").display())),
        ("huge", "head -c 17M /dev/zero >etc/ld.so.cache".to_owned()),
    ];
    for (tag, make) in caches {
        image.run(&format!("rm -f etc/ld.so.cache; {make}"));
        image.commit(tag);
    }
    let _up = up_with_driver(s);
    for tag in ["missing", "cut", "fifo", "link"] {
        assert_libcuda_is(s, tag, "host");
    }
    assert_eq!(s.read("hosts-own"), "kept");
    task(s, ANA, "huge", "true").fails(125, "/etc/ld.so.cache is larger than 16 MiB");
}

fn ROOT_CGROUPS_IMAGES_CC_StubsAndStaleDriversInAnImageAreNotLoaded(s: &Sandbox) {
    let image = Tree::cuda_image(s, "image");
    image.library("usr/local/cuda-12.4/lib64/stubs/libcuda.so", "libcuda.so.1", "stub");
    image.library(&format!("{SYSTEM}/libcuda.so.570.86.10"), "libcuda.so.1", "stale");
    image.library("usr/local/nvidia/lib64/libcuda.so.565.57.01", "libcuda.so.1", "stale");
    image.library("usr/local/cuda-11.8/compat/libcuda.so.520.61.05", "libcuda.so.1", "old");
    image.run("echo /usr/local/cuda/lib64/stubs >etc/ld.so.conf.d/00-stubs.conf");
    image.ldconfig("");
    image.commit("a");
    let _up = up_with_driver(s);
    assert_libcuda_is(s, "a", "host");
    for folder in
        ["/usr/local/cuda/lib64/stubs", "/usr/local/cuda-11.8/compat", "/lib/x86_64-linux-gnu"]
    {
        assert_libcuda_is(s, &format!("a --env LD_LIBRARY_PATH={folder}"), "host");
    }
}

/// Commits the image with a CUDA forward-compatibility library of that version. `branches` are the
/// driver branches that its ELF note lists, if it has a note.
fn commit_with_compat(image: &Tree, tag: &str, version: &str, branches: Option<&str>) {
    let note = branches.map(|list| format!("-DBRANCHES='\"{list}\"'")).unwrap_or_default();
    image.run(&format!("rm -rf {COMPAT}"));
    image.library_with(&format!("{COMPAT}/libcuda.so.{version}"), "libcuda.so.1", "compat", &note);
    image.library(&format!("{COMPAT}/{JIT}.{version}"), &format!("{JIT}.1"), "compat");
    image.commit(tag);
}

fn ROOT_CGROUPS_IMAGES_CC_ACompatLibraryIsUsedWhereItSuitsTheHost(s: &Sandbox) {
    let image = Tree::cuda_image(s, "image");
    image.ldconfig("");
    let _up = up_with_driver(s);
    for (tag, version, branches, expected) in [
        ("newer", "570.86.10", None, "compat"),
        ("same-branch", "550.127.05", None, "host"),
        ("listed", "575.57.08", Some("535, 550, 570"), "compat"),
        ("not-listed", "590.44.01", Some("535, 570, 580"), "host"),
        ("listed-same-branch", "550.127.05", Some("535, 550"), "compat"),
        ("listed-but-older", "550.54.14", Some("535, 550"), "host"),
        ("damaged-note", "570.86.10", Some("]"), "compat"),
    ] {
        commit_with_compat(&image, tag, version, branches);
        assert_libcuda_is(s, tag, expected);
        let on_path = format!("{tag} --env LD_LIBRARY_PATH=/usr/local/cuda/compat");
        let both = task(s, ANA, &on_path, &format!("load libcuda.so.1; load {JIT}.1")).succeeds();
        assert_eq!(both, format!("{expected}\n{expected}\n"), "{tag}");
    }
    // Libraries that it lacks are still the host's.
    let script = format!("load {JIT}.1; load {JIT}.{VERSION}; load libnvidia-ml.so.1");
    assert_eq!(task(s, ANA, "newer", &script).succeeds(), "compat\nhost\n");
}

fn ROOT_CGROUPS_IMAGES_CC_ACompatLibraryIsNotUsedOnGeForce(s: &Sandbox) {
    let image = Tree::cuda_image(s, "image");
    commit_with_compat(&image, "a", "570.86.10", None);
    image.ldconfig("/usr/local/cuda/compat");
    image.commit("vllm");
    s.tell_driver(0, "model", "NVIDIA GeForce RTX 4090");
    let _up = up_with_driver(s);
    assert_libcuda_is(s, "vllm", "host");
}

/// Puts the driver's libraries for EGL, Vulkan, OpenCL and OptiX in `folder`.
fn host_with_graphics<'a>(s: &'a Sandbox, folder: &str) -> Tree<'a> {
    let host = Tree::new(s, "host");
    for (stem, major, label) in [
        ("libEGL_nvidia", 0, "egl"),
        ("libGLX_nvidia", 0, "vulkan"),
        ("libnvidia-opencl", 1, "opencl"),
        ("libnvoptix", 1, "optix"),
    ] {
        host.library(
            &format!("{folder}/{stem}.so.{VERSION}"),
            &format!("{stem}.so.{major}"),
            label,
        );
    }
    host.library(&format!("{folder}/libnvidia-nvvm70.so.4"), "libnvidia-nvvm70.so.4", "nvvm70");
    host
}

fn assert_loaders_find_the_driver(s: &Sandbox) {
    let image = Tree::cuda_image(s, "image");
    image.run(&format!("cp -a {}/{SYSTEM}/. {SYSTEM}", unpacked("loaders").display()));
    image.commit("a");
    let stale = r#"{"file_format_version": "1.0.0", "ICD": {"library_path": "/gone.so"}}"#;
    image.run(&format!(
        "mkdir -p usr/share/vulkan/icd.d; echo '{stale}' >usr/share/vulkan/icd.d/nvidia_icd.json"
    ));
    image.commit("own-manifest");
    let _up = s.up("--driver-root host");
    let vulkan = "load libvulkan.so.1 vkEnumerateInstanceExtensionProperties";
    for (script, expected) in [
        ("load libEGL.so.1 eglGetDisplay", "egl\n"),
        (vulkan, "vulkan\n"),
        ("load libOpenCL.so.1 clGetPlatformIDs", "opencl\n"),
        ("load libnvidia-nvvm70.so.4", "nvvm70\n"),
        ("load libnvoptix.so.1; cat /usr/share/nvidia/nvoptix.bin", "optix\nweights\n"),
        ("which nvidia-cuda-mps-server", "/usr/bin/nvidia-cuda-mps-server\n"),
    ] {
        assert_eq!(task(s, ANA, "a", script).succeeds(), expected, "{script}");
    }
    let script = format!("{vulkan}; find /etc /usr -name 'nvidia_icd*'");
    let seen = task(s, ANA, "own-manifest", &script).succeeds();
    assert_eq!(seen, "vulkan\n/usr/share/vulkan/icd.d/nvidia_icd.json\n");
}

fn ROOT_CGROUPS_IMAGES_CC_LOADERS_EXTRAS_LoadersFindTheDriverInDebiansLayout(s: &Sandbox) {
    let folder = format!("{SYSTEM}/nvidia/tesla-550");
    let host = host_with_graphics(s, &folder);
    host.library(
        &format!("{SYSTEM}/nvidia/current/libnvidia-nvvm70.so.4"),
        "libnvidia-nvvm70.so.4",
        "other",
    );
    let extras = unpacked("nvidia-extras");
    host.run(&format!("cp -a {}/usr .; echo weights >{folder}/nvoptix.bin", extras.display()));
    assert_loaders_find_the_driver(s);
}

/// The layout of NVIDIA's RPM packages, whose Vulkan manifest has the library's full path.
fn ROOT_CGROUPS_IMAGES_CC_LOADERS_EXTRAS_LoadersFindTheDriverInNvidiasLayout(s: &Sandbox) {
    host_with_graphics(s, "usr/lib64").run(&format!(
        "mkdir -p usr/bin usr/share/nvidia usr/share/vulkan/icd.d
         echo weights >usr/share/nvidia/nvoptix.bin
         cp {0}/usr/sbin/nvidia-cuda-mps-server usr/bin
         sed 's|libGLX|/usr/lib64/&|' {0}/usr/share/vulkan/icd.d/nvidia_icd.json \
           >usr/share/vulkan/icd.d/nvidia_icd.x86_64.json",
        unpacked("nvidia-extras").display()
    ));
    assert_loaders_find_the_driver(s);
}

fn ROOT_CGROUPS_IMAGES_CC_EXTRAS_EachTaskHasItsOwnMpsDaemon(s: &Sandbox) {
    Tree::cuda_image(s, "image").commit("a");
    Tree::new(s, "host").run(&format!("cp -a {}/usr .", unpacked("nvidia-extras").display()));
    s.shell(ROOT, "mkdir -m 777 pipes").succeeds();
    let _up = up_with_driver(s);

    // The daemon refuses to start if another has its pipes.
    let script = format!(
        "set -e; PATH=$PATH:{}; nvidia-cuda-mps-control -d
         echo get_default_active_thread_percentage | nvidia-cuda-mps-control
         read go; ls $CUDA_MPS_LOG_DIRECTORY; echo quit | nvidia-cuda-mps-control",
        s.path("host/usr/bin").display()
    );
    let in_image = "--image oci:images:a -v pipes:/pipes --env CUDA_MPS_PIPE_DIRECTORY=/pipes";
    for flags in ["", in_image] {
        let mut tasks = Vec::new();
        for user in [ANA, BEN] {
            let mut run = s.job(user, &format!("run --gpus 1 {flags}"), &script);
            let mut task = run.env("CUDA_MPS_PIPE_DIRECTORY", s.path("pipes")).start();
            assert_eq!(task.line(), "100.0");
            tasks.push(task);
        }
        for mut task in tasks {
            task.send("go");
            assert_eq!(task.finish().exits(0, "").stdout(), "control.log\nserver.log\n");
        }
    }
    let script = "echo $CUDA_MPS_PIPE_DIRECTORY $CUDA_MPS_LOG_DIRECTORY";
    let seen = s.job(ANA, "run --env CUDA_MPS_LOG_DIRECTORY=/logs", script).succeeds();
    assert_eq!(seen, "/dev/shm/nvidia-mps /logs\n");
}
