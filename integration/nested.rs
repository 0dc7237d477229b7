//! `--nested`: a task may mount in user namespaces of its own, and its fence still holds.

use crate::{
    fence::{OPEN_EACH_GPU, access_with},
    support::{ANA, CommandExt, ROOT, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_USERNS_BWRAP_BubblewrapRunsOnlyWhereItIsAllowed,
    ROOT_CGROUPS_USERNS_FUSE_BINDFS_ANestedTaskCanMountFuse,
    ROOT_CGROUPS_USERNS_TheFenceHoldsInsideAUserNamespace both,
];

const BWRAP: &str = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /mnt id -u";

fn ROOT_CGROUPS_USERNS_BWRAP_BubblewrapRunsOnlyWhereItIsAllowed(s: &Sandbox) {
    let _master = s.master("");
    let agent = s.agent("");
    s.job(ANA, "run --nested", BWRAP).fails(125, "--allow-nested");
    drop(agent);
    let _agent = s.agent("--allow-nested");
    s.job(ANA, "run", BWRAP).fails(1, "Operation not permitted");
    s.job(ROOT, "run --nested", BWRAP).fails(125, "not for root");
    assert_eq!(s.job(ANA, "run --nested", BWRAP).succeeds(), "61000\n");
}

fn ROOT_CGROUPS_USERNS_FUSE_BINDFS_ANestedTaskCanMountFuse(s: &Sandbox) {
    let _up = s.up("--allow-nested");
    let script = "mkdir from to; echo through fuse >from/file
        unshare -Urm sh -c 'bindfs --no-allow-other from to && cat to/file && umount to'";
    assert_eq!(s.job(ANA, "run --nested", script).succeeds(), "through fuse\n");
    s.job(ANA, "run", "cat /dev/fuse").fails(1, "No such file");
}

fn ROOT_CGROUPS_USERNS_TheFenceHoldsInsideAUserNamespace(s: &Sandbox) {
    let _up = s.up("--allow-nested");
    let attempts = r#"
        mkdir v1 v2 memory; mount -t tmpfs own /mnt && echo can mount
        mount -t cgroup -o devices cgroup v1; mount -t cgroup -o memory cgroup memory
        mount -t cgroup2 cgroup v2
        for write in 'a v1/devices.allow' '-1 memory/memory.limit_in_bytes' 'max v2/memory.max'; do
            echo ${write% *} | dd of=${write#* } conv=nocreat && echo wrote $write
        done
        for dir in v1 v2; do mountpoint -q $dir && mkdir $dir/new && echo made a cgroup; done
        mknod /mnt/gpu c 195 0 && echo made a node
        umount state/agent && echo uncovered the state
        mount -o remount,rw,bind /sys && echo made /sys writable
        echo $BERTH_GPUS"#;
    s.write("inside", &format!("{attempts}\n{OPEN_EACH_GPU}"));
    let printed =
        s.job(ANA, "run --nested --gpus 1 --mem 64M", "unshare -UrmC sh inside").succeeds();
    let ["can mount", gpu, access] = printed.lines().collect::<Vec<_>>()[..] else {
        panic!("{printed}");
    };
    assert_eq!(access, access_with(&[gpu]));
}
