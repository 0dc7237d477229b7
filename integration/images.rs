//! What a task finds in an image and in its volumes, and how the agent caches images.

use std::fs;

use serde_json::json;
use tar::EntryType;

use crate::{
    fence::{OPEN_EACH_GPU, access_with},
    support::{ANA, BEN, CommandExt, GPUS, Layer, ROOT, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_IMAGES_VerifyDeviceAccessInAnImage both,
    ROOT_CGROUPS_IMAGES_AnImagesSettingsMeanWhatTheyDoInDocker,
    ROOT_CGROUPS_IMAGES_TheCallerGetsAnAccountAndAHomeAndCannotChangeTheImage,
    ROOT_CGROUPS_IMAGES_AnImageMadeForAnotherUserCanBeWorkedIn,
    ROOT_CGROUPS_IMAGES_CachesInRootsHomeCanBeWritten,
    ROOT_CGROUPS_IMAGES_VolumesAndLayoutsAreOpenedAsTheCaller,
    ROOT_CGROUPS_IMAGES_NothingInAnImageReachesTheHostOrGainsAPrivilege,
    ROOT_CGROUPS_IMAGES_ABadImageFailsTheLaunchAndLeavesNoPartialLayer,
    ROOT_CGROUPS_IMAGES_AnArchiveMayLackItsPaddingButNotItsContent,
    ROOT_CGROUPS_IMAGES_UnusedLayersAreEvictedWhenTheCacheIsOverItsSize,
    ROOT_CGROUPS_IMAGES_UnusedLayersAreEvictedWhenAPullNeedsSpace,
    ROOT_CGROUPS_AnImageDirectoryOfAnotherUserIsRefused,
    ROOT_CGROUPS_IMAGES_LocalRunsAnImageAndLeavesNothing,
    ROOT_CGROUPS_VolumesAndSharedMemoryNeedNoImage,
];

pub const IMAGE_CACHE: &str = "state/agent/images";

fn ROOT_CGROUPS_IMAGES_VerifyDeviceAccessInAnImage(s: &Sandbox) {
    // The stand-in reads this file from beside itself.
    let gpus = s.read("driver/gpus");
    let cuda = Layer::new()
        .file("usr/lib/x86_64-linux-gnu/gpus", 0o644, &gpus)
        .file("usr/local/nvidia/lib64/gpus", 0o644, &gpus)
        .file("usr/local/cuda/compat/libcuda.so.535.1", 0o644, "");
    s.make_image("cuda", "--config.env NVIDIA_VISIBLE_DEVICES=all", [Layer::base(), cuda]);
    let _daemons = (s.master(""), s.agent(""));
    let image = "--image oci:images:cuda -v driver:/driver";

    s.berth(&format!("run {image} --resources cpus:0.1;mem:128 -- nvidia-smi"))
        .fails(127, "command not found");
    s.berth(&format!("run {image} --resources cpus:0.1;mem:128 -- /driver/nvidia-smi"))
        .fails(4, "");
    let task = &s.show(2)["tasks"][0];
    assert_eq!(states(task), "TASK_PENDING TASK_STAGING TASK_STARTING TASK_RUNNING TASK_FAILED");

    let listed = format!("GPU 0: Stand-in GPU (UUID: {})\n", GPUS[0].1);
    for path in ["", "--env LD_LIBRARY_PATH=/usr/local/nvidia/lib64", "--env LD_LIBRARY_PATH=/opt"]
    {
        let words = format!(
            "run {image} {path} --resources cpus:0.1;mem:128;gpus:1 -- nvidia-smi --list-gpus"
        );
        assert_eq!(s.berth_as(ANA, &words).succeeds(), listed);
    }
    let with_gpu = format!("run {image} --gpus 1 --env LD_LIBRARY_PATH=/opt");
    let mut seen = s.job(
        ANA,
        &with_gpu,
        "echo $LD_LIBRARY_PATH; unset LD_LIBRARY_PATH; nvidia-smi --list-gpus",
    );
    assert_eq!(seen.succeeds(), format!("/opt:/usr/local/nvidia/lib64\n{listed}"));
    let task = &s.show(3)["tasks"][0];
    assert_eq!(states(task), "TASK_PENDING TASK_STAGING TASK_STARTING TASK_RUNNING TASK_FINISHED");

    for (count, held) in [(0, &[][..]), (1, &[GPUS[0].1])] {
        assert_eq!(
            s.job(ROOT, &format!("run {image} --gpus {count}"), OPEN_EACH_GPU).succeeds(),
            access_with(held) + "\n"
        );
    }
    s.job(ROOT, &format!("run {image} --gpus 1"), "echo >>/usr/bin/nvidia-smi")
        .fails(1, "Read-only");
    s.berth(&format!("run {image} --gpus 1 -- ls /usr/local/cuda/compat")).fails(1, "No such file");
}

fn ROOT_CGROUPS_IMAGES_AnImagesSettingsMeanWhatTheyDoInDocker(s: &Sandbox) {
    let config = "--config.entrypoint echo --config.entrypoint entry --config.cmd default \
                  --config.env A=image --config.env B=image --config.workingdir /work/here";
    s.make_image("a", config, [Layer::base()]);
    s.make_image("bare", "", [Layer::base()]);
    let _up = s.up("");
    let run = |words: &str| s.berth_as(ANA, &format!("run --image oci:images:a {words}"));
    assert_eq!(run("").succeeds(), "entry default\n");
    assert_eq!(run("-- own").succeeds(), "entry own\n");
    assert_eq!(run("--entrypoint pwd").succeeds(), "/work/here\n");
    assert_eq!(run("--entrypoint= --workdir /bin -- pwd").succeeds(), "/bin\n");
    let variables = run("--env B=flag --entrypoint env").env("CALLERS", "1").succeeds();
    assert!(
        variables.contains("A=image\n")
            && variables.contains("B=flag\n")
            && !variables.contains("CALLERS"),
        "{variables}"
    );
    s.berth("run --image oci:images:bare").fails(125, "no command");
    s.make_image("cleared", "--config.entrypoint '' --config.cmd true", [Layer::base()]);
    s.berth("run --image oci:images:cleared").succeeds();

    let image = format!("oci:{}:a", s.path("images").display());
    assert_eq!((&s.show(1)["image"], &s.show(1)["name"]), (&json!(image), &json!("images")));
    assert_eq!(s.berth_as(BEN, "show --json 1").json()["image"], json!(null));
    s.write("job.yaml", "image: oci:images:a\nvolume: ['job.yaml:/a:ro', 'images:/b']\nentrypoint: ls\ncommand: [/a, /b/index.json]\n");
    assert_eq!(s.berth_as(ANA, "run -f job.yaml").succeeds(), "/a\n/b/index.json\n");
}

fn ROOT_CGROUPS_IMAGES_TheCallerGetsAnAccountAndAHomeAndCannotChangeTheImage(s: &Sandbox) {
    s.write("passwd", crate::support::USERS);
    s.write("resolver", "nameserver 127.0.0.53\n");
    s.shell(ROOT, "mount --bind passwd /etc/passwd && mount --bind resolver /etc/resolv.conf")
        .succeeds();
    let accounts = Layer::new()
        .file("etc/passwd", 0o644, "other:x:61000:1::/other:/bin/sh\n")
        .link("etc/resolv.conf", "/run/none");
    s.make_image("a", "", [Layer::base(), accounts]);
    let _up = s.up("");
    let script = "id -un; id -G; touch ~/own /tmp/own && echo $HOME; cat /etc/resolv.conf";
    let seen = s.job(ANA, "run --image oci:images --output out-%j", script).succeeds();
    assert_eq!(seen, "ana\n61000 61001\n/home/ana\nnameserver 127.0.0.53\n");
    assert_eq!(s.read("out-1"), seen);
    s.job(ROOT, "run --image oci:images", "echo changed >/lib64/ld-linux-x86-64.so.2; touch /made")
        .succeeds();
    s.job(
        ROOT,
        "run --image oci:images",
        "! ls /made /home/ana && /lib64/ld-linux-x86-64.so.2 --version",
    )
    .succeeds();

    s.job(
        ANA,
        "run --image oci:images -v images:/home/ana/.cache/a/b",
        "mkdir ~/.cache/own ~/.cache/a/own",
    )
    .succeeds();

    let roots = Layer::new()
        .entry(EntryType::Directory, "root", b"", |header| header.set_mode(0o700))
        .dir("root/work")
        .dir("theirs");
    s.make_image(
        "roots",
        "--config.env HOME=/theirs --config.workingdir /root/work",
        [Layer::base(), roots],
    );
    let seen = s
        .job(ANA, "run --image oci:images:roots", "touch here ~/own && pwd && cat /etc/passwd")
        .succeeds();
    assert_eq!(seen, "/root/work\nana:x:61000:61000::/theirs:/bin/sh\n");
}

/// Adds a directory that belongs to the image's own user, uid 1000 as in Jupyter's and Ubuntu's
/// images.
fn add_image_users_dir(layer: Layer, (path, mode): (&str, u32)) -> Layer {
    layer.entry(EntryType::Directory, path, b"", |header| {
        header.set_mode(mode);
        header.set_uid(1000);
        header.set_gid(100);
    })
}

fn ROOT_CGROUPS_IMAGES_AnImageMadeForAnotherUserCanBeWorkedIn(s: &Sandbox) {
    let dirs = [
        ("home/jovyan", 0o2750),
        ("home/jovyan/work", 0o2750),
        ("home/jovyan/.local", 0o700),
        ("home/jovyan/.local/share", 0o700),
        ("home/jovyan/.local/share/jupyter", 0o700),
        ("opt/conda", 0o750),
        ("opt/conda/bin", 0o750),
        ("srv/app", 0o700),
        ("srv/app/src", 0o555),
        ("srv/data", 0o700),
        ("srv/scripts", 0o700),
        ("var/lib/service", 0o700),
        ("var/lib/service/home", 0o700),
    ];
    let jupyter = dirs
        .into_iter()
        .fold(Layer::new(), add_image_users_dir)
        .file("opt/conda/bin/jupyter", 0o755, "#!/bin/sh\necho lab\n")
        .file("srv/scripts/start", 0o755, "#!/bin/sh\necho started\n")
        .link("app", "/srv/app/src");
    let config = "--config.env PATH=/opt/conda/bin:/bin --config.workingdir /home/jovyan/work";
    s.make_image("a", config, [Layer::base(), jupyter]);
    s.shell(ROOT, "umoci config --image images:a --tag lab --config.env HOME=/home/jovyan")
        .succeeds();
    s.shell(ROOT, "chmod -R a+rX images").succeeds();
    let _up = s.up("");
    let run = |flags: &str, script| s.job(ANA, &format!("run --image oci:images:{flags}"), script);

    assert_eq!(run("a", "touch new && pwd").succeeds(), "/home/jovyan/work\n");
    assert_eq!(run("a --workdir /app", "touch new && pwd -P").succeeds(), "/srv/app/src\n");
    assert_eq!(run("a --workdir /", "jupyter").succeeds(), "lab\n");
    run("lab --workdir /", "touch ~/work/new && mkdir ~/.local/share/jupyter/runtime").succeeds();
    run("a --workdir / --env HOME=/var/lib/service/home", "touch ~/new").succeeds();
    run("a --workdir / -v images:/srv/data/in", "ls /srv/data/in/index.json").succeeds();
    let start = "run --image oci:images:a --workdir / -- /srv/scripts/start";
    assert_eq!(s.berth_as(ANA, start).succeeds(), "started\n");
    run("a --workdir /", "ls /srv/scripts").fails(1, "Permission denied");
}

fn ROOT_CGROUPS_IMAGES_CachesInRootsHomeCanBeWritten(s: &Sandbox) {
    let of_root = |layer: Layer, (path, mode): (&str, u32)| {
        layer.entry(EntryType::Directory, path, b"", |header| header.set_mode(mode))
    };
    let dirs = [("root", 0o550), ("root/.cache", 0o700), ("root/.cache/huggingface/hub", 0o755)];
    let vllm = dirs.into_iter().fold(Layer::new(), of_root).link("root/.cache/etc", "/etc");
    let vllm = (0..1100).fold(vllm, |layer, n| layer.dir(&format!("root/.cache/uv/archive/{n}")));
    s.make_image("vllm", "", [Layer::base(), vllm]);
    let _up = s.up("");
    let script = "mkdir /root/.triton /root/.cache/vllm /root/.cache/huggingface/hub/model && \
                  find /root /home /etc -type d -user 61000 | wc -l";
    // Berth gives the user at most 1,000 of root's directories, and the script makes three more.
    assert_eq!(s.job(ANA, "run --image oci:images:vllm", script).succeeds(), "1003\n");
}

fn ROOT_CGROUPS_IMAGES_VolumesAndLayoutsAreOpenedAsTheCaller(s: &Sandbox) {
    s.make_image("a", "", [Layer::base()]);
    s.shell(BEN, "mkdir -m 700 private && mkdir -m 777 private/open && echo secret >private/open/file && cp -r images private/").succeeds();
    s.shell(ANA, "mkdir own && ln -s private/open link").succeeds();
    let _up = s.up("");
    let run =
        |user, flags: &str, script| s.job(user, &format!("run --image oci:images {flags}"), script);
    assert_eq!(run(BEN, "-v private/open:/v", "cat /v/file").succeeds(), "secret\n");
    for source in ["private/open", "link", "private/open/file"] {
        run(ANA, &format!("-v {source}:/v"), "true").fails(125, "Permission denied");
    }
    run(
        ANA,
        "-v own:/app -v images:/app/in/here",
        "echo made >/app/file; ls /app/in/here/index.json",
    )
    .succeeds();
    assert_eq!(s.shell(ROOT, "stat -c %u own/file own/in").succeeds(), "61000\n61000\n");
    run(ANA, "-v own:/app:ro", "touch /app/file").fails(1, "Read-only");
    run(ANA, "-v images:/app -v own:/app/new", "true").fails(125, "Permission denied");
    run(ANA, "-v missing:/app", "true").fails(125, "No such file");
    // What is hidden from a task on the host's files is hidden in a volume.
    assert_eq!(run(ROOT, "-v state:/state", "ls /state/agent").succeeds(), "");

    s.berth_as(BEN, "run --image oci:private/images -- true").succeeds();
    s.berth_as(ANA, "run --image oci:private/images -- true").fails(125, "Permission denied");
    // The layer is in the cache, but a user who can read only the manifest must not get it.
    s.make_image("secret", "", [Layer::base(), Layer::new().noise("secret", 100_000)]);
    s.berth("run --image oci:images:secret -- true").succeeds();
    s.shell(ROOT, "find images/blobs -size +90k -size -110k -exec chmod 600 {} +").succeeds();
    s.berth_as(ANA, "run --image oci:images:secret -- true").fails(125, "Permission denied");
}

fn ROOT_CGROUPS_IMAGES_NothingInAnImageReachesTheHostOrGainsAPrivilege(s: &Sandbox) {
    s.shell(ROOT, "mkdir host && echo kept >host/file").succeeds();
    let host = s.path("host").display().to_string();
    let busybox = fs::read("/bin/busybox").unwrap();
    let hostile = Layer::new()
        .file(&format!("../../../../../../../..{host}/dots"), 0o644, "")
        .file(&format!("{host}/absolute"), 0o644, "")
        .link("out", &host)
        .file("out/through", 0o644, "")
        .file("out/.wh.file", 0o644, "")
        .link("etc/passwd", &format!("{host}/file"))
        .link("etc/hosts", &format!("{host}/file"))
        .link("home", &host)
        .link("proc", &host)
        .link("usr/local", &host)
        .file("setuid/id", 0o4755, busybox)
        .entry(EntryType::Char, "gpu", b"", |header| {
            header.set_device_major(121).and_then(|()| header.set_device_minor(0)).unwrap();
        });
    s.make_image("a", "", [Layer::base(), hostile]);
    s.make_image(
        "hard",
        "",
        [
            Layer::base(),
            Layer::new().hard_link("stolen", &format!("../../../../../../../..{host}/file")),
        ],
    );
    let _up = s.up("");
    let seen = s
        .job(
            ANA,
            "run --gpus 1 --image oci:images:a -v images:/out/volume",
            "/setuid/id -u; ! ls /gpu",
        )
        .succeeds();
    assert_eq!(seen, "61000\n");
    s.berth("run --image oci:images:hard -- true").fails(125, "/stolen");
    assert_eq!(
        s.shell(ROOT, "ls -A host; cat host/file; stat -c %u host").succeeds(),
        "file\nkept\n0\n"
    );
    s.shell(ANA, &format!("ls {IMAGE_CACHE}/layers")).fails(2, "Permission denied");
    s.job(ROOT, "run --image oci:images:a", "/bin/busybox chmod 700 /proc/1/exe").fails(1, "");
    let null = s
        .job(ROOT, "run --image oci:images:a", "/bin/busybox stat -Lc %d /proc/self/fd/0")
        .succeeds();
    assert_ne!(null, s.shell(ROOT, "stat -c %d /dev/null").succeeds());
    s.berth_as(ANA, "ps").succeeds();
}

fn ROOT_CGROUPS_IMAGES_ABadImageFailsTheLaunchAndLeavesNoPartialLayer(s: &Sandbox) {
    let with = |layer| [Layer::base(), layer];
    s.make_image("damaged", "", with(Layer::new().noise("file", 100_000)));
    s.shell(ROOT, "find images/blobs -size +90k -size -110k -exec dd if=/dev/zero of={} bs=1 count=9 seek=999 conv=notrunc ';'").succeeds();
    s.make_image("foreign", "--architecture s390x", [Layer::base()]);
    s.make_image("bomb", "", with(Layer::new().file("zeros", 0o644, vec![0; 40 << 20])));
    s.make_image("large", "", with(Layer::new().file("zeros", 0o644, vec![0; 20 << 20])));
    s.make_image("good", "", [Layer::base()]);
    s.mount_tmpfs("disk", "size=24m");
    let _up = s.up("--image-dir disk --max-image 32M");
    s.berth("run --image oci:images:good -- true").succeeds();
    let causes = [
        ("none", "has no tag none"),
        ("foreign", "it is built for linux/s390x"),
        ("damaged", "is damaged"),
        ("bomb", "--max-image"),
        ("large", "is full"),
    ];
    for (job, (tag, cause)) in (2..).zip(causes) {
        s.berth(&format!("run --gpus 1 --image oci:images:{tag} -- true")).fails(125, cause);
        assert_eq!(s.show(job)["tasks"][0]["reason"], "LAUNCH_FAILED");
        assert!(s.executors().iter().all(|executor| executor.exits()));
        assert_eq!(s.count_layers_and_scratch("disk/berth-images"), (1, 0), "{tag}");
    }

    // A hard link to a file in a lower layer copies that file, and the copy counts too.
    let links = ["a", "b", "c"].map(|name| Layer::new().hard_link(name, "zeros"));
    s.make_image(
        "links",
        "",
        with(Layer::new().file("zeros", 0o644, vec![0; 8 << 20])).into_iter().chain(links),
    );
    let flags = s.host_flags("--simulate-gpus 1");
    s.berth(&format!("run --local {flags} --max-image 32M --image oci:images:links -- true"))
        .fails(125, "--max-image");
    s.berth("run --gpus 4 --image oci:images:good -- true").succeeds();
}

fn ROOT_CGROUPS_IMAGES_AnArchiveMayLackItsPaddingButNotItsContent(s: &Sandbox) {
    s.write("file", "12345");
    for (tag, bytes) in [("unpadded", 512 + 5), ("cut", 512 + 4)] {
        s.make_image(tag, "", [Layer::base()]);
        let add = format!(
            "tar -cf whole file && head -c {bytes} whole >part && umoci raw add-layer --image images:{tag} part"
        );
        s.shell(ROOT, &add).succeeds();
    }
    let _up = s.up("");
    assert_eq!(s.berth("run --image oci:images:unpadded -- cat /file").succeeds(), "12345");
    s.berth("run --image oci:images:cut -- true")
        .fails(125, "/file: the archive ends in the middle");
}

fn ROOT_CGROUPS_IMAGES_UnusedLayersAreEvictedWhenTheCacheIsOverItsSize(s: &Sandbox) {
    for tag in ["a", "b", "c"] {
        s.make_image(tag, "", [Layer::base(), Layer::new().file(tag, 0o644, vec![0; 10 << 20])]);
    }
    let _up = s.up("--image-cache 30M");
    let listed = |user| -> Vec<String> {
        let images = s.berth_as(user, "images --json").json();
        let describe = |image: &serde_json::Value| {
            format!(
                "{} {}",
                image["image"].as_str().unwrap().rsplit(':').next().unwrap(),
                image["in_use"]
            )
        };
        images.as_array().unwrap().iter().map(describe).collect()
    };
    let mut running = s.job(ANA, "run --image oci:images:a", "echo; read go; ls /a").start();
    running.line();
    let first = s.executors().remove(0);
    for tag in ["b", "c"] {
        s.berth_as(BEN, &format!("run --image oci:images:{tag} -- true")).succeeds();
        assert!(s.executors().iter().all(|executor| executor.pid == first.pid || executor.exits()));
    }
    assert_eq!(listed(ROOT), ["c false", "a true"]);
    assert_eq!(listed(ANA), ["a true"]);
    s.berth_as(ANA, "images prune").fails(1, "root");
    assert!(s.berth("images prune").succeeds().starts_with("node1: freed 10M"));
    assert_eq!(s.count_layers_and_scratch(IMAGE_CACHE), (2, 1));
    running.send("go");
    assert_eq!(running.finish().exits(0, "").stdout(), "/a\n");
    assert!(first.exits());
    s.berth("images prune").succeeds();
    assert_eq!(s.count_layers_and_scratch(IMAGE_CACHE), (0, 0));
}

fn ROOT_CGROUPS_IMAGES_UnusedLayersAreEvictedWhenAPullNeedsSpace(s: &Sandbox) {
    s.mount_tmpfs("disk", "size=48m");
    let _up = s.up("--image-dir disk");
    for tag in ["a", "b"] {
        s.make_image(tag, "", [Layer::base(), Layer::new().file(tag, 0o644, vec![0; 24 << 20])]);
        s.berth(&format!("run --image oci:images:{tag} -- ls /{tag}")).succeeds();
        assert!(s.executors().iter().all(|executor| executor.exits()));
        assert_eq!(s.count_layers_and_scratch("disk/berth-images"), (2, 0));
    }
}

fn ROOT_CGROUPS_AnImageDirectoryOfAnotherUserIsRefused(s: &Sandbox) {
    s.shell(ROOT, "mkdir -m 1777 a b && mkdir roots").succeeds();
    s.shell(ANA, "mkdir a/berth-images && ln -s ../roots b/berth-images").succeeds();
    let run = |dir| {
        format!("run --local {} --image-dir {dir} -- true", s.host_flags("--simulate-gpus 1"))
    };
    s.berth(&run("a")).fails(125, "belongs to uid 61000");
    s.berth(&run("b")).fails(125, "cannot keep images in");
    assert_eq!(s.shell(ROOT, "ls -A roots").succeeds(), "");
}

fn ROOT_CGROUPS_IMAGES_LocalRunsAnImageAndLeavesNothing(s: &Sandbox) {
    s.make_image("a", "--config.cmd pwd", [Layer::base()]);
    s.mount_tmpfs("tmp", "");
    let mut local = s.berth(&format!(
        "run --local {} --gpus 1 --image oci:images",
        s.host_flags("--simulate-gpus 1")
    ));
    assert_eq!(local.env("TMPDIR", s.path("tmp")).succeeds(), "/\n");
    assert_eq!(s.shell(ROOT, "ls -A tmp").succeeds(), "");
}

fn ROOT_CGROUPS_VolumesAndSharedMemoryNeedNoImage(s: &Sandbox) {
    let _up = s.up("");
    s.shell(ANA, "mkdir from to && touch from/file").succeeds();
    let flags = format!("run --shm-size 3M -v from:{}:ro", s.path("to").display());
    let ran =
        s.job(ANA, &flags, "ls to; df --output=size /dev/shm; touch to/file").fails(1, "Read-only");
    assert_eq!(ran.stdout().split_whitespace().collect::<Vec<_>>(), ["file", "1K-blocks", "3072"]);
    s.mount_tmpfs("shared", "");
    s.shell(ROOT, "mount --make-shared shared && mkdir shared/later").succeeds();
    let flags = format!("run -v shared:{}:ro", s.path("to").display());
    let mut task = s.job(ROOT, &flags, "echo; read go; touch to/later/file").start();
    task.line();
    s.mount_tmpfs("shared/later", "");
    task.send("go");
    task.finish().exits(1, "Read-only");
    s.berth("run -v from:/no/such/place -- true").fails(125, "No such file");
    s.berth("run -v from:relative -- true").fails(2, "absolute");
}
