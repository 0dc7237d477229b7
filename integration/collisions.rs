//! Tasks on one host share no pid, port, core or temporary folder.

use std::{collections::BTreeSet, path::Path};

use crate::support::{ANA, Background, CommandExt, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_MPI_SeveralMpirunsShareAHost,
    ROOT_CGROUPS_NoTwoTasksHaveTheSamePidOrTorchrunPort,
    ROOT_CGROUPS_ATaskHasATemporaryFolderOfItsOwn,
];

pub const ALLREDUCE: &str = r#"
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
int main(void) {
    int one = 1, sum;
    cpu_set_t cpus;
    MPI_Init(NULL, NULL);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    sched_getaffinity(0, sizeof cpus, &cpus);
    printf("%d ranks, %d cpus\n", sum, CPU_COUNT(&cpus));
    return MPI_Finalize();
}"#;

fn ROOT_CGROUPS_MPI_SeveralMpirunsShareAHost(s: &Sandbox) {
    let _up = s.up("");
    s.write("allreduce.c", ALLREDUCE);
    s.shell(ROOT, "mpicc -o allreduce allreduce.c").succeeds();
    let cpus = s.shell(ROOT, "nproc").succeeds();
    // Shared memory alone, so that nothing is sent to any network interface but loopback.
    let mpirun = "mpirun --allow-run-as-root --mca btl self,vader --mca pml ob1 \
                  --mca oob_tcp_if_include lo";
    let run = |flags: &str, ranks: &str| {
        s.berth(&format!("run -e HOME=/ {flags} -- {mpirun} {ranks} ./allreduce")).succeeds()
    };
    let line = |ranks: u32| format!("{ranks} ranks, {} cpus\n", cpus.trim());
    assert_eq!(run("--tasks 4", "--host localhost:2 -np 2"), line(2).repeat(8));
    // Left to itself, `mpirun` binds a single rank to core 0.
    assert_eq!(run("--tasks 2", "-np 1"), line(1).repeat(2));
}

fn ROOT_CGROUPS_NoTwoTasksHaveTheSamePidOrTorchrunPort(s: &Sandbox) {
    let _up = s.up("");
    let script = "echo $$; sh -c 'echo $$'; echo $PET_MASTER_PORT; read stop";
    let mut tasks: Vec<Background> =
        (0..3).map(|_| s.job(ANA, "run --gpus 1", script).start()).collect();
    for what in ["the command's pid", "its child's", "the port"] {
        let values: BTreeSet<u32> = tasks.iter_mut().map(|t| t.line().parse().unwrap()).collect();
        assert_eq!(values.len(), 3, "{what}");
    }
    let mut own_port =
        s.job(ANA, "run --gpus 1 -e MASTER_PORT=7", "echo $MASTER_PORT,$PET_MASTER_PORT");
    assert_eq!(own_port.succeeds(), "7,\n");
    for task in tasks {
        task.finish();
    }
}

fn ROOT_CGROUPS_ATaskHasATemporaryFolderOfItsOwn(s: &Sandbox) {
    let _up = s.up("");
    let exists = |dir: &str| {
        assert!(s.executors().iter().all(|executor| executor.exits()));
        Path::new(dir.trim()).exists()
    };
    let script = "stat -c '%u %a' $TMPDIR >&2; echo $TMPDIR";
    let mut from_login_host = s.job(ANA, "run", script);
    let empty = from_login_host.env("TMPDIR", "/only/on/the/login/host").fails(0, "61000 700");
    assert!(!exists(&empty.stdout()));
    assert!(exists(&s.job(ANA, "run", "mktemp").succeeds()));

    let mut killed =
        s.job(ANA, "run", "mkdir -m 1555 $(mktemp -d)/d; echo $TMPDIR; exec sleep 600").start();
    let dir = killed.line();
    s.berth("kill 3").succeeds();
    killed.finish();
    assert!(!exists(&dir));

    let usable = s.job(ANA, "run", "echo $TMPDIR").env("TMPDIR", "/var/tmp").succeeds();
    assert_eq!(usable, "/var/tmp\n");
}
