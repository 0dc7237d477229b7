//! The order in which a task's processes get SIGTERM lets a program save its state.

use crate::support::{ANA, CommandExt, Sandbox};

crate::tests![
    ROOT_CGROUPS_PYTHON_ATrainerSavesWithItsWorkersAlive,
    ROOT_CGROUPS_PYTHON_WorkersAreStoppedAfterHalfTheGrace,
    ROOT_CGROUPS_PYTHON_TheStopOrderCanBeChosen,
    ROOT_CGROUPS_TheOutputFilesLastLineSaysWhyBerthEndedTheTask,
];

/// On SIGTERM it asks its worker for a last answer, as a trainer finishes its step. With the argument
/// `join`, it first waits for the worker to end.
const TRAINER: &str = "
import multiprocessing, signal, sys
def work(pipe):
    while True:
        pipe.send(pipe.recv())
def ask():
    try:
        ours.send('alive')
        return ours.recv()
    except (EOFError, OSError):
        return 'dead'
if __name__ == '__main__':
    if 'forkserver' in sys.argv:
        multiprocessing.set_start_method('forkserver')
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.Process(target=work, args=[theirs], daemon=True)
    worker.start()
    theirs.close()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGTERM, lambda *_: None)
    print(ask())
    signal.sigwait([signal.SIGTERM])
    if 'join' in sys.argv:
        worker.join()
    print('saved with its worker', ask())
";

/// Kills the job once the trainer is ready, and returns what that prints afterwards.
fn stop(s: &Sandbox, flags: &str, script: &str) -> String {
    s.write("trainer.py", TRAINER);
    let job = s.job(ANA, &format!("submit {flags}"), script).succeeds();
    let mut logs = s.berth(&format!("logs -f {job}")).start();
    assert_eq!(logs.line(), "alive");
    s.berth(&format!("kill {job}")).succeeds();
    logs.finish().stdout()
}

fn ROOT_CGROUPS_PYTHON_ATrainerSavesWithItsWorkersAlive(s: &Sandbox) {
    let _up = s.up("");
    for script in [
        "exec /usr/bin/python3 trainer.py",
        "bash -c '/usr/bin/python3 trainer.py; true'",
        "exec /usr/bin/python3 trainer.py forkserver",
    ] {
        assert_eq!(stop(s, "--grace 10m", script), "saved with its worker alive\n", "{script}");
    }
}

fn ROOT_CGROUPS_PYTHON_WorkersAreStoppedAfterHalfTheGrace(s: &Sandbox) {
    let _up = s.up("");
    let printed = stop(s, "--grace 10s", "exec /usr/bin/python3 trainer.py join");
    assert_eq!(printed, "saved with its worker dead\n");
}

fn ROOT_CGROUPS_PYTHON_TheStopOrderCanBeChosen(s: &Sandbox) {
    let _up = s.up("");
    let printed = stop(s, "--grace 10m --stop all", "exec /usr/bin/python3 trainer.py join");
    assert_eq!(printed, "saved with its worker dead\n");
    // The shell's child is no worker. It outlives the first SIGTERM, and gets its own at the end.
    let script = r#"mkfifo ask answer
        trap 'echo >ask; read x <answer; echo command first; exit' TERM
        sh -c 'trap "echo child last; exit" TERM; sleep 600 &
               echo alive; read x <ask; echo >answer; wait' &
        wait"#;
    assert_eq!(stop(s, "--grace 10m --stop command", script), "command first\nchild last\n");
}

fn ROOT_CGROUPS_TheOutputFilesLastLineSaysWhyBerthEndedTheTask(s: &Sandbox) {
    let _up = s.up("");
    let flags = "run --output logs/%j/%t.out";
    s.job(ANA, flags, "echo own failure; exit 3").fails(3, "");
    assert_eq!(s.read("logs/1/0.out"), "own failure\n");
    assert_eq!(s.shell(ANA, "stat -c %u logs logs/1").succeeds(), "61000\n61000\n");

    let mut run = s.job(ANA, flags, "printf 'ready\\nunfinished'; exec sleep 600").start();
    assert_eq!(run.line(), "ready");
    s.berth("kill 2").succeeds();
    run.finish();
    let expected = "ready\nunfinished\nberth: TASK_KILLED (KILLED_BY_USER): killed on request\n";
    assert_eq!(s.read("logs/2/0.out"), expected);

    s.job(ANA, &format!("{flags} --time 100ms"), "exec sleep 600").fails(143, "");
    let expected = "berth: TASK_FAILED (TIME_LIMIT): reached its time limit of 100ms\n";
    assert_eq!(s.read("logs/3/0.out"), expected);
    s.berth_as(ANA, "run --output driver/new/out -- true").fails(125, "Permission denied");
}
