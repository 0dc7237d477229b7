//! `berth exec`, and tasks that run on a terminal.

use crate::{
    fence::{OPEN_EACH_GPU, access_with},
    support::{ANA, BEN, CommandExt, GPUS, Layer, Network, ROOT, Sandbox, Terminal},
};

crate::tests![
    ROOT_CGROUPS_ExecIsDeniedWhatItsTaskIsDenied both,
    ROOT_CGROUPS_ExecPassesOnStreamsAndExitCodes,
    ROOT_CGROUPS_ExecEndsWithItsCallerAndWithItsTask,
    ROOT_CGROUPS_ExecEndsWithItsCallerEvenIfItsInputIsBackedUp,
    ROOT_CGROUPS_RunGivesARealTerminal,
    ROOT_CGROUPS_AJobEndsWithItsTerminal,
    ROOT_CGROUPS_IMAGES_TerminalsWorkInAnImage,
    ROOT_CGROUPS_NETNS_TerminalsWorkFromAnotherHost,
];

fn start_sleeper(s: &Sandbox, flags: &str) {
    let job = s.berth_as(ANA, &format!("submit {flags} -- sleep 600")).succeeds();
    s.wait(&format!("{}.0 --state TASK_RUNNING", job.trim()));
}

fn ROOT_CGROUPS_ExecIsDeniedWhatItsTaskIsDenied(s: &Sandbox) {
    let _up = s.up("");
    let facts = format!(
        "{OPEN_EACH_GPU}; echo $(id -u; id -G; pwd; umask; echo $OWN $BERTH_GPUS; cat /proc/self/cgroup
         readlink /proc/self/ns/*; grep -E '^(Cap|NoNew|Seccomp)' /proc/self/status)"
    );
    let mut task =
        s.job(ANA, "run --gpus 1 --mem 64M --env OWN=task", &format!("{facts}; read stop")).start();
    let own = [task.line(), task.line()];
    assert_eq!(own[0], access_with(&[GPUS[0].1]));
    s.wait("1.0 --state TASK_RUNNING");
    for caller in [ANA, ROOT] {
        let seen = s.job(caller, "exec 1", &facts).env("OWN", "caller").succeeds();
        assert_eq!(seen.lines().collect::<Vec<_>>(), own);
    }
    s.berth_as(BEN, "exec 1.0 -- true").fails(125, "job 1 belongs to 61000");
    // From inside, every cgroup namespace looks like the root, so compare from outside too.
    let mut exec_process = s.job(ANA, "exec 1", "echo; read stop").start();
    exec_process.line();
    let cgroups = |script: &str| {
        let pid = s.processes(&format!("sh -c {script}"))[0].pid;
        std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap()
    };
    assert_eq!(cgroups("echo; read stop"), cgroups(&format!("{facts}; read stop")));
    exec_process.finish();
    task.finish();
}

fn ROOT_CGROUPS_ExecPassesOnStreamsAndExitCodes(s: &Sandbox) {
    let _up = s.up("");
    start_sleeper(s, "");
    let bytes: Vec<u8> = (0..2_000_000u32).map(|n| (n % 251) as u8).collect();
    assert!(s.berth_as(ANA, "exec 1 -- cat").given(bytes.clone()).exits(0, "").bytes == bytes);
    assert_eq!(
        s.job(ANA, "exec 1", "echo out; echo err >&2; exit 7").fails(7, "err").stdout(),
        "out\n"
    );
    s.job(ANA, "exec 1", "kill -USR1 $$").fails(138, "");
    s.berth_as(ANA, "exec 1 -- no-such-program").fails(127, "command not found");
    s.berth_as(ANA, "exec 1.1 -- true").fails(125, "1.1");
    assert_eq!(
        (s.berth("logs 1").succeeds().as_str(), &s.show(1)["state"]),
        ("", &"RUNNING".into())
    );
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
    s.berth_as(ANA, "exec 1 -- true").fails(125, "not running");
}

fn ROOT_CGROUPS_ExecEndsWithItsCallerAndWithItsTask(s: &Sandbox) {
    let _up = s.up("");
    start_sleeper(s, "");
    let script = "echo; while :; do sleep 1; done";
    let start = || {
        let mut caller = s.job(ANA, "exec 1", script).start();
        caller.line();
        caller
    };
    let caller = start();
    let exec_process = s.processes(&format!("sh -c {script}")).remove(0);
    caller.process.kill();
    caller.finish();
    assert!(exec_process.exits());

    let caller = start();
    s.berth("kill 1").succeeds();
    caller.finish().exits(143, "");
    s.wait("1 --state KILLED");
}

/// Checks the terminal's type and size, a resize, Ctrl-C and the exit code. `sh` must be running on
/// it.
#[track_caller]
fn exercise_shell(mut terminal: Terminal) {
    terminal.sees("$ ");
    terminal.press("echo $TERM $(stty size </dev/tty)\r");
    terminal.sees("vt100 30 100\r\n");
    terminal.press(
        "sh -c 'trap \"stty size; exit\" WINCH; echo $((6 * 7)); while sleep 0.1; do :; done'\r",
    );
    terminal.sees("42\r\n");
    terminal.resize(40, 132);
    terminal.sees("40 132\r\n");
    terminal.sees("$ ");
    terminal.press("sh -c 'echo $((6 * 8)); exec sleep 601'\r");
    terminal.sees("48\r\n");
    terminal.press("\x03");
    terminal.sees("$ ");
    terminal.press("echo status $?; exit 5\r");
    terminal.sees("status 130");
    assert_eq!(terminal.ends_restored(), Some(5));
}

fn ROOT_CGROUPS_ExecEndsWithItsCallerEvenIfItsInputIsBackedUp(s: &Sandbox) {
    let _up = s.up("");
    start_sleeper(s, "");
    let mut exec = s.shell(ANA, "exec berth exec 1 -- yes unread </dev/zero").start();
    // By the time that so much has come out, the input has filled every buffer on its way in.
    for _ in 0..2_000_000 {
        assert_eq!(exec.line(), "unread");
    }
    let command = s.processes("yes unread").remove(0);
    exec.process.kill();
    exec.finish();
    assert!(command.exits());
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
}

fn ROOT_CGROUPS_RunGivesARealTerminal(s: &Sandbox) {
    let _up = s.up("");
    exercise_shell(Terminal::run(s.berth_as(ANA, "run -it --gpus 1 -- sh")));
    start_sleeper(s, "");
    exercise_shell(Terminal::run(s.berth_as(ANA, "exec -it 2 -- sh")));
    s.berth("kill 2").succeeds();
    s.wait("2 --state KILLED");

    let piped = s.berth_as(ANA, "run -qt -- sh").given(b"test -t 0 && echo $((6 * 7))\n".into());
    assert!(piped.exits(0, "").stdout().contains("42\r\n"));
    s.berth("run -it --tasks 2 -- sh").fails(2, "one task");
}

fn ROOT_CGROUPS_AJobEndsWithItsTerminal(s: &Sandbox) {
    let _up = s.up("");
    let mut terminal = Terminal::run(s.job(
        ANA,
        "run -it --gpus 1 --grace 1h",
        "trap '' TERM; echo up; sleep 600",
    ));
    terminal.sees("up\r\n");
    terminal.hang_up();
    s.wait("1 --state KILLED");
}

fn ROOT_CGROUPS_IMAGES_TerminalsWorkInAnImage(s: &Sandbox) {
    s.make_image("a", "--config.cmd sh", [Layer::base().file("only-here", 0o644, "image")]);
    let _up = s.up("");
    exercise_shell(Terminal::run(s.berth_as(ANA, "run -it --image oci:images")));
    start_sleeper(s, "--image oci:images");
    assert_eq!(s.berth("exec 2 -- cat /only-here").succeeds(), "image");
    exercise_shell(Terminal::run(s.berth_as(ANA, "exec -it 2 -- sh")));
    s.berth("kill 2").succeeds();
    s.wait("2 --state KILLED");
}

fn ROOT_CGROUPS_NETNS_TerminalsWorkFromAnotherHost(s: &Sandbox) {
    let network = Network::new(s, 3);
    let address = "10.0.0.1:7070";
    let _master = s.master(&format!("--listen {address}"));
    let mut agent = s.remote_agent("far", address, &format!("--join {}", s.token("")));
    let _agent = network.spawn_on(2, &mut agent).ready("registered with the master");
    start_sleeper(s, "");
    network.on(3, || {
        s.log_in("ana", address);
        exercise_shell(Terminal::run(s.remote("ana", "run -it -- sh")));
        exercise_shell(Terminal::run(s.remote("ana", "exec -it 1 -- sh")));
        s.remote("ana", "images").succeeds();
    });
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
}
