//! Slurm's commands. Each script in `cases/` must print what it prints on real Slurm, which is in
//! the `.out` file beside it. `scripts/compare-slurm` checks those files against a real Slurm.

use std::process::Command;

use crate::{
    collisions::ALLREDUCE,
    support::{ANA, CommandExt, Daemon, ROOT, Sandbox, Terminal, python_with},
};

crate::tests![
    ROOT_CGROUPS_SlurmsHeadersAreReadAsSlurmReadsThem,
    ROOT_CGROUPS_SlurmsVariablesAreSetWhenSlurmSetsThem,
    ROOT_CGROUPS_SlurmsFilesAndExitCodesAreTheSame,
    ROOT_CGROUPS_SlurmsStepsRunWhereSlurmRunsThem,
    ROOT_CGROUPS_SlurmsQueueCommandsPrintTheSame,
    ROOT_CGROUPS_SlurmsArraysAndAccountingAreTheSame,
    ROOT_CGROUPS_SlurmsInteractiveJobsAreTheSame,
    ROOT_CGROUPS_SlurmsListingsAreTheSame,
    ROOT_CGROUPS_SlurmsRanksAreLaidOutAndSignalledTheSame,
    ROOT_CGROUPS_SlurmsDrainKeepsItsReason,
    ROOT_CGROUPS_SlurmsAllocationEndsWithItsClientAndNotWithTheMaster,
    ROOT_CGROUPS_SlurmsIdsMeanOnlyTheirOwnJobs,
    ROOT_CGROUPS_SlurmsPtyIsATerminal,
    ROOT_CGROUPS_SUBMITIT_SlurmsSubmititRunsArraysNodesAndARequeue,
    ROOT_CGROUPS_MPI_SlurmsAllocationIsUsedByMpirun,
    ROOT_CGROUPS_SlurmsOptionsAreNeverIgnoredInSilence,
    ROOT_CGROUPS_SlurmsSignalReachesTheStepsAndNotTheScript,
];

/// The cluster that `scripts/compare-slurm` describes.
fn start_cluster(s: &Sandbox) -> [Daemon; 3] {
    s.write("queues", "queues: [{name: default}, {name: gpu}]");
    s.berth("slurm link links").succeeds();
    s.shell(ANA, "mkdir work").succeeds();
    let agent = |name: &str| {
        s.agent(&format!(
            "--name {name} --state-dir {name} --simulate-gpus 4 --resources cpus:8;mem:8192"
        ))
    };
    [s.master("--queues queues"), agent("node1"), agent("node2")]
}

fn shell(s: &Sandbox, script: &str) -> Command {
    s.shell(ANA, &format!("PATH=$PWD/links:$PATH; cd work\n{script}"))
}

/// Waits until no job is live.
fn finish(s: &Sandbox) {
    s.until("ps", |jobs| jobs[0].is_null());
}

macro_rules! same_as_slurm {
    ($test:ident, $case:literal) => {
        fn $test(s: &Sandbox) {
            let _daemons = start_cluster(s);
            let ran = shell(s, include_str!(concat!("cases/", $case, ".sh"))).run();
            let expected = include_str!(concat!("cases/", $case, ".out"));
            let stdout = ran.stdout();
            let differing =
                stdout.lines().zip(expected.lines()).find(|(ours, slurms)| ours != slurms);
            assert!(stdout == expected, "{differing:?} in:\n{stdout}\n{}", ran.stderr);
            finish(s);
        }
    };
}

same_as_slurm!(ROOT_CGROUPS_SlurmsHeadersAreReadAsSlurmReadsThem, "header");
same_as_slurm!(ROOT_CGROUPS_SlurmsVariablesAreSetWhenSlurmSetsThem, "variables");
same_as_slurm!(ROOT_CGROUPS_SlurmsFilesAndExitCodesAreTheSame, "files");
same_as_slurm!(ROOT_CGROUPS_SlurmsStepsRunWhereSlurmRunsThem, "steps");
same_as_slurm!(ROOT_CGROUPS_SlurmsQueueCommandsPrintTheSame, "queue");
same_as_slurm!(ROOT_CGROUPS_SlurmsArraysAndAccountingAreTheSame, "arrays");
same_as_slurm!(ROOT_CGROUPS_SlurmsInteractiveJobsAreTheSame, "interactive");
same_as_slurm!(ROOT_CGROUPS_SlurmsListingsAreTheSame, "listings");
same_as_slurm!(ROOT_CGROUPS_SlurmsRanksAreLaidOutAndSignalledTheSame, "ranks");

fn ROOT_CGROUPS_SlurmsDrainKeepsItsReason(s: &Sandbox) {
    let _daemons = start_cluster(s);
    let drain = "links/scontrol update NodeName=node[1-2] State=DRAIN Reason='a fan'";
    s.shell(ANA, drain).fails(1, "only root");
    s.shell(ROOT, &format!("{drain}; links/scontrol update nodename=node1 state=resume"))
        .succeeds();
    assert_eq!(shell(s, "sinfo -h -R -o '%N %T %E'").succeeds(), "node2 drained a fan\n");
    assert!(s.berth("agents").succeeds().contains("a fan"));
}

fn ROOT_CGROUPS_SlurmsOptionsAreNeverIgnoredInSilence(s: &Sandbox) {
    let _daemons = start_cluster(s);
    let sbatch = |header: &str| {
        s.write("work/job.sh", &format!("#!/bin/sh\n#SBATCH -H\n{header}\n"));
        shell(s, "sbatch job.sh")
    };
    sbatch("#SBATCH -A lab --qos high --profile all\n#SBATCH --hint=x")
        .fails(0, "Berth ignores --hint (line 4), --profile (line 3)\n");
    assert_eq!(s.show(1)["tags"], serde_json::json!({"account": "lab", "qos": "high"}));
    shell(s, "berth submit --hold sh job.sh").fails(0, "only sbatch reads");
    sbatch("#SBATCH --licenses x").fails(1, "does not support --licenses (line 3)");
    sbatch("#SBATCH -C a|b").fails(255, "--constraint (line 3)");
    sbatch("#SBATCH -p none").fails(1, "--partition (line 3) specification `none`");
    sbatch("#SBATCH -m arbitrary").fails(255, "--distribution (line 3)");
    sbatch("\r").fails(1, "DOS line breaks");
    sbatch("true\n#SBATCH -c2").fails(0, "line 4 is only a comment");
    sbatch("#SBATCH -n10 --test-only").fails(0, "has no estimate");
    shell(s, "sbatch -n10 --test-only --wrap true").fails(0, "using 10 processors");
    shell(s, "sbatch --gres gpu:9 --test-only --wrap true").fails(1, "is not available");
    sbatch("#SBATCH --kill-on-invalid-dep=no").fails(255, "--kill-on-invalid-dep (line 3)");
    sbatch("#PBS -l nodes=2").fails(0, "such as line 3");
    let untouched = "SCANCEL_PARTITION=gpu scancel -t PD; SQUEUE_STATES=PD squeue -h -j 1 -o %t";
    assert_eq!(shell(s, untouched).succeeds(), "PD\n");
    s.berth("slurm link links").succeeds();
    s.shell(ROOT, "touch sbatch; berth slurm link .").fails(1, "exists already");
    shell(s, "scancel --me").succeeds();
    finish(s);
}

fn ROOT_CGROUPS_SlurmsSignalReachesTheStepsAndNotTheScript(s: &Sandbox) {
    let _daemons = start_cluster(s);
    let step = r#"srun sh -c "trap \"echo warned; exit 0\" USR1; sleep 600 & wait"; echo goes on"#;
    let script =
        format!("sbatch -Q -W -N2 -t1 --signal USR1@50 -o new/out --wrap '{step}'; cat new/out");
    assert_eq!(shell(s, &script).succeeds(), "warned\nwarned\ngoes on\n");
}

fn ROOT_CGROUPS_SlurmsAllocationEndsWithItsClientAndNotWithTheMaster(s: &Sandbox) {
    let [master, _agents @ ..] = start_cluster(s);
    let mut outlasting =
        shell(s, "exec salloc -Q sh -c 'srun echo ran </dev/null; read stop; srun echo again'")
            .start();
    assert_eq!(outlasting.line(), "ran");
    drop(master);
    let _master = s.master("--queues queues");
    outlasting.send("");
    assert_eq!(outlasting.line(), "again");
    outlasting.finish();
    s.wait("1");

    shell(s, "salloc -Q --gres gpu:1 sh -c 'srun true; kill -9 $PPID'; true").succeeds();
    s.wait("2 --state FAILED");
    shell(s, "srun -N2 --gpus 3 sh -c 'rm -rf /dev/shm/*; exit 4'").fails(4, "exit code 4");
    finish(s);
}

fn ROOT_CGROUPS_SlurmsIdsMeanOnlyTheirOwnJobs(s: &Sandbox) {
    let _daemons = start_cluster(s);
    let first_cancels_itself =
        "[ $SLURM_ARRAY_TASK_ID = 1 ] || { scancel $SLURM_JOB_ID; sleep 600; }";
    shell(s, &format!("sbatch -Q -W -a 0-1%1 --wrap '{first_cancels_itself}'; true")).succeeds();
    assert_eq!(shell(s, "sacct -XnP -o state").succeeds(), "CANCELLED\nCOMPLETED\n");
    s.submit("--hold --tag array=1 --tag array-index=1", "true");
    assert_eq!(shell(s, "squeue -h -o %i").succeeds(), "3\n");
    shell(s, "scontrol release Name=3").fails(1, "Invalid job id");
    s.berth("kill 3").succeeds();

    let alone =
        "sbatch -Q -W -d singleton -a 0-2 --wrap 'mkdir running && srun true && rmdir running'";
    shell(s, &format!("{alone} & {alone} && wait $!")).succeeds();
    finish(s);
}

fn ROOT_CGROUPS_SlurmsPtyIsATerminal(s: &Sandbox) {
    let _daemons = start_cluster(s);
    let mut terminal = Terminal::run(shell(s, "exec srun -N2 --gres gpu:1 --pty sh"));
    terminal.sees("$ ");
    terminal.press("echo $SLURM_GPUS_ON_NODE $(stty size </dev/tty); exit 5\r");
    terminal.sees("1 30 100\r\n");
    assert_eq!(terminal.ends_restored(), Some(5));
    assert_eq!(s.show(1)["tasks"][0]["exit_code"], 5);
}

fn ROOT_CGROUPS_MPI_SlurmsAllocationIsUsedByMpirun(s: &Sandbox) {
    let _daemons = start_cluster(s);
    s.write("allreduce.c", ALLREDUCE);
    s.shell(ROOT, "mpicc -o allreduce allreduce.c").succeeds();
    // The flags keep Open MPI's traffic on loopback.
    let script = "#!/bin/sh\n#SBATCH -N2 --ntasks-per-node 2 -o out -e errors\n\
                  HOME=$PWD mpirun --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo \
                  --mca oob_tcp_if_include lo sh -c '../allreduce | cut -d, -f1; echo $BERTH_AGENT'";
    s.write("work/job.sh", script);
    let printed = shell(s, "sbatch -Q -W job.sh; cat errors >&2; sort out").succeeds();
    assert_eq!(printed, "4 ranks\n".repeat(4) + "node1\nnode1\nnode2\nnode2\n");
}

fn ROOT_CGROUPS_SUBMITIT_SlurmsSubmititRunsArraysNodesAndARequeue(s: &Sandbox) {
    let _daemons = start_cluster(s);
    s.write("work/jobs.py", include_str!("with_submitit.py"));
    let python = python_with("submitit").unwrap();
    let run = format!("PATH=$PWD/links:$PATH; cd work; {} jobs.py", python.display());
    let printed = s.shell(ROOT, &run).succeeds();
    let ranks =
        "[(0, 'node1', '0,1'), (1, 'node1', '0,1'), (2, 'node2', '0,1'), (3, 'node2', '0,1')]";
    assert_eq!(printed, format!("[4, 9, 16] 2_2\n{ranks}\n('resumed', '1')\n"));
    finish(s);
}
