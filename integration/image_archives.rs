//! Images in tar files, sparse files in layers, and the choice among an index's platforms.

use std::fs;

use serde_json::{Value, json};

use crate::{
    image_pulls::{make_index, make_printing_image},
    support::{ANA, BEN, CommandExt, Layer, Network, ROOT, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AnArchiveThatSkopeoWritesRuns,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_EachLayoutOfDockerSaveRuns,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AnArchiveIsReadWithItsUsersRightsAndChecked,
    ROOT_CGROUPS_IMAGES_ASparseFileIsUnpackedWithItsContentAndHoles,
    ROOT_CGROUPS_IMAGES_ASparseFileWithABadMapIsRefused,
    ROOT_CGROUPS_IMAGES_PlainAmd64IsChosenOverAVariant,
];

/// Writes `oci:images:TAG` to a tar file. `destination` is as skopeo takes it.
#[track_caller]
fn save_archive(s: &Sandbox, tag: &str, destination: &str) {
    // The tmpfs keeps skopeo from leaving its caches on the host.
    let copy = format!(
        "mount -t tmpfs none /var/lib && skopeo --tmpdir . copy -q oci:images:{tag} {destination} && chmod 644 *.tar"
    );
    s.command(ROOT, "unshare").args(["-m", "sh", "-c", &copy]).succeeds();
}

fn read_json(s: &Sandbox, path: &str) -> Value {
    serde_json::from_str(&s.read(path)).unwrap()
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AnArchiveThatSkopeoWritesRuns(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _up = s.up("");
    make_printing_image(s, "a", "");
    save_archive(s, "a", "docker-archive:Saved.tar:team/a:1");
    save_archive(s, "a", "oci-archive:oci.tar:v1");
    s.shell(ROOT, "gzip -1k Saved.tar").succeeds();
    let compressed = zstd::encode_all(fs::File::open(s.path("oci.tar")).unwrap(), 1).unwrap();
    fs::write(s.path("oci.tar.zst"), compressed).unwrap();
    let run = |image: &str| s.berth_as(ANA, &format!("run --image {image}"));
    for image in [
        "docker-archive:Saved.tar",
        "docker-archive:Saved.tar:team/a:1",
        "docker-archive:Saved.tar.gz",
        "oci-archive:oci.tar",
        "oci-archive:oci.tar:v1",
        "oci-archive:oci.tar.zst",
    ] {
        assert_eq!(run(image).succeeds(), "a", "{image}");
    }
    run("docker-archive:Saved.tar:team/a:2").fails(125, "its names are: docker.io/team/a:1");
    run("oci-archive:oci.tar:v2").fails(125, "its tags are: v1");
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_EachLayoutOfDockerSaveRuns(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _up = s.up("");
    let run = |image: &str| s.berth_as(ANA, &format!("run --image docker-archive:{image}"));
    make_printing_image(s, "a", "");
    make_printing_image(s, "b", "");

    // Before Docker 25, each layer is a `layer.tar`, which may be a link to another. Other tools
    // compress them.
    save_archive(s, "a", "docker-archive:a.tar:a:1");
    s.shell(ROOT, "mkdir old && tar -C old -xf a.tar && mkdir old/linked old/squeezed").succeeds();
    let mut listed = read_json(s, "old/manifest.json");
    let [base, top] = [0, 1].map(|n| listed[0]["Layers"][n].as_str().unwrap().to_owned());
    listed[0]["Layers"] = json!(["linked/layer.tar", "squeezed/layer.tar"]);
    s.write("old/manifest.json", &listed.to_string());
    let script = format!(
        "cd old && ln -s ../{base} linked/layer.tar && gzip -n <{top} >squeezed/layer.tar && tar -cf ../old.tar ."
    );
    s.shell(ROOT, &script).succeeds();
    assert_eq!(run("old.tar").succeeds(), "a");

    // Since then, the archive is an OCI layout, with `manifest.json` beside its index.
    let blob = |descriptor: &Value| {
        format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))
    };
    let describe = |entry: &Value| {
        let manifest = read_json(s, &format!("images/{}", blob(entry)));
        let layers: Vec<String> = manifest["layers"].as_array().unwrap().iter().map(blob).collect();
        let tag = entry["annotations"]["org.opencontainers.image.ref.name"].as_str().unwrap();
        json!({"Config": blob(&manifest["config"]), "RepoTags": [format!("app:{tag}")], "Layers": layers})
    };
    let index = read_json(s, "images/index.json");
    let listed: Value = index["manifests"].as_array().unwrap().iter().map(describe).collect();
    s.write("images/manifest.json", &listed.to_string());
    s.shell(ROOT, "tar -C images -cf new.tar .").succeeds();
    assert_eq!(run("new.tar:docker.io/library/app:b").succeeds(), "b");
    assert_eq!(run("new.tar:@0").succeeds(), "a");
    assert_eq!(s.berth_as(ANA, "run --image oci-archive:new.tar:b").succeeds(), "b");
    run("new.tar").fails(125, "the archive has 2 images; its names are: app:a, app:b");
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AnArchiveIsReadWithItsUsersRightsAndChecked(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _up = s.up("--max-image 32M");
    let run = |user, file: &str| s.berth_as(user, &format!("run --image docker-archive:{file}"));
    make_printing_image(s, "secret", "");
    save_archive(s, "secret", "docker-archive:bens.tar");
    s.shell(ROOT, &format!("chown {BEN} bens.tar && chmod 600 bens.tar")).succeeds();
    assert_eq!(run(BEN, "bens.tar").succeeds(), "secret");
    run(ANA, "bens.tar").fails(125, "Permission denied");

    // The cache has that layer now. An archive that only names its digest must not get it.
    s.shell(ROOT, "mkdir forged && tar -C forged -xf bens.tar").succeeds();
    let top = read_json(s, "forged/manifest.json")[0]["Layers"][1].as_str().unwrap().to_owned();
    let script = format!(
        "echo other >forged/{top} && tar -C forged -cf forged.tar . && \
         rm forged/{top} && ln -s $PWD/bens.tar forged/{top} && tar -C forged -cf leads-out.tar . && \
         head -c 100000 forged.tar >cut.tar && tar -cf export.tar -C driver/dev --no-recursion . && \
         yes | head -c 5000 >text.tar && head -c 33M /dev/zero | gzip -1 >bomb.tar && mkfifo fifo.tar"
    );
    s.shell(ROOT, &script).succeeds();
    for (file, cause) in [
        ("forged.tar", "is damaged"),
        ("leads-out.tar", "the archive has no"),
        ("cut.tar", "it is cut short"),
        ("export.tar", "make it with `docker save`"),
        ("text.tar", "cannot be read as a tar archive"),
        ("bomb.tar", "more than 32 MiB"),
        ("fifo.tar", "not a regular file"),
        ("absent.tar", "No such file"),
    ] {
        run(ANA, file).fails(125, cause);
    }
}

/// Makes `oci:images:TAG`, with `layer.tar` on top of the base.
fn add_layer(s: &Sandbox, tag: &str) {
    let add = format!("umoci raw add-layer --image images:base --tag {tag} layer.tar");
    s.shell(ROOT, &format!("{add} && chmod -R a+rX images")).succeeds();
}

fn ROOT_CGROUPS_IMAGES_ASparseFileIsUnpackedWithItsContentAndHoles(s: &Sandbox) {
    let _up = s.up("--max-image 64M");
    s.make_image("base", "", [Layer::base()]);
    // Enough parts that the map of format 1.0 takes several blocks, and a hole at each end.
    let make = "mkdir -p tree/data && cd tree/data && truncate -s 3M parts hole && echo after >then && \
        for n in $(seq 100); do echo part $n | dd of=parts bs=16K seek=$n conv=notrunc status=none; done";
    s.shell(ROOT, make).succeeds();
    let describe = "/bin/busybox sha256sum * && /bin/busybox stat -c '%n %s %a' *";
    let expected = s.shell(ROOT, &format!("cd tree/data && {describe}")).succeeds();
    for (tag, format) in [
        ("pax-0.0", "pax --sparse-version 0.0"),
        ("pax-0.1", "pax --sparse-version 0.1"),
        ("pax-1.0", "pax --sparse-version 1.0"),
        ("gnu", "gnu"),
    ] {
        s.shell(ROOT, &format!("tar -C tree --sparse --format {format} -cf layer.tar data"))
            .succeeds();
        assert!(s.path("layer.tar").metadata().unwrap().len() < 1 << 20, "tar found no holes");
        add_layer(s, tag);
        let words = format!("run --image oci:images:{tag} --workdir /data");
        assert_eq!(s.job(ANA, &words, describe).succeeds(), expected, "{tag}");
    }

    // Holes take no room, so they do not count toward --max-image.
    let make =
        "truncate -s 100G tree/lastlog && tar -C tree --sparse --format pax -cf layer.tar lastlog";
    s.shell(ROOT, make).succeeds();
    add_layer(s, "vast");
    let size = s
        .job(ANA, "run --image oci:images:vast", "/bin/busybox stat -c '%s %b' /lastlog")
        .succeeds();
    assert_eq!(size, format!("{} 0\n", 100u64 << 30));
}

fn ROOT_CGROUPS_IMAGES_ASparseFileWithABadMapIsRefused(s: &Sandbox) {
    let _up = s.up("");
    s.make_image("base", "", [Layer::base()]);
    let padded = |map: &str| format!("{map:\0<512}");
    let cases = [
        ("size=8 map=0,2", "four".to_owned(), "has a damaged map"),
        ("size=8 map=6,4", "four".to_owned(), "has a damaged map"),
        ("size=8 map=0,2,1,2", "four".to_owned(), "has a damaged map"),
        ("size=8 map=18446744073709551615,4", "four".to_owned(), "has a damaged map"),
        ("size=8 numbytes=4 offset=0", "four".to_owned(), "has a damaged map"),
        ("major=1 minor=0 realsize=8", padded("2\n0\n4\n"), "has a damaged map"),
        ("major=1 minor=0 realsize=8", padded("99999999\n"), "has more than 1048576 parts"),
        ("major=1 minor=0 name=a\nb", padded("0\n"), "has a newline in its name"),
        ("major=2 minor=0 realsize=8", padded("0\n"), "is in format 2.0"),
    ];
    for (index, (records, content, cause)) in cases.into_iter().enumerate() {
        let records: Vec<String> =
            records.split(' ').map(|record| format!("GNU.sparse.{record}")).collect();
        let pairs = records.iter().map(|record| record.split_once('=').unwrap());
        let mut layer = tar::Builder::new(Vec::new());
        layer.append_pax_extensions(pairs.map(|(key, value)| (key, value.as_bytes()))).unwrap();
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        layer.append_data(&mut header, "GNUSparseFile.1/a", content.as_bytes()).unwrap();
        fs::write(s.path("layer.tar"), layer.into_inner().unwrap()).unwrap();
        add_layer(s, &index.to_string());
        s.berth_as(ANA, &format!("run --image oci:images:{index} -- true"))
            .fails(125, &format!("it is a sparse file that {cause}"));
    }
}

fn ROOT_CGROUPS_IMAGES_PlainAmd64IsChosenOverAVariant(s: &Sandbox) {
    let _up = s.up("");
    let run = |tag: &str| s.berth_as(ANA, &format!("run --image oci:images:{tag}")).succeeds();
    make_printing_image(s, "amd64-v9", "");
    make_printing_image(s, "amd64-v2", "");
    make_index(s, "variants");
    assert_eq!(run("variants"), "amd64-v2");
    make_printing_image(s, "amd64-v4", "");
    make_printing_image(s, "amd64", "");
    make_index(s, "all");
    assert_eq!(run("all"), "amd64");
}
