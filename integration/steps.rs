//! Steps: `berth exec --all`.

use prost::Message;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio_stream::{StreamExt, iter, pending};
use tonic::{Code, Status};

use crate::{
    fence::{OPEN_EACH_GPU, access_with},
    support::{
        ANA, BEN, Background, CommandExt, Network, ROOT, Sandbox,
        grpc::{
            self,
            pb::{self, client_service_client::ClientServiceClient},
        },
    },
};

crate::tests![
    ROOT_CGROUPS_AStepNumbersItsRanksAndExitsWithTheHighestCode,
    ROOT_CGROUPS_AStepsRanksAreInTheirTasksFence,
    ROOT_CGROUPS_AStepPassesOnInputAndSignals,
    ROOT_CGROUPS_AStepEndsWithItsClientAndWithItsJob,
    ROOT_CGROUPS_AStepEndsIfItsClientIsKilledWhileTheMasterIsAway,
    ROOT_CGROUPS_AStepInsideItsJobSurvivesRestartsAndLosesNothing,
    ROOT_CGROUPS_AStepsRankRunsOnceAndEndsWhenAbandoned,
    ROOT_CGROUPS_AStepsRankRefusesOversizedRequests,
    ROOT_CGROUPS_AStepThatCannotHaveAllItsStreamsFails,
    ROOT_CGROUPS_AStepsRankEndsAfterItsClientsTaskHasDied,
    ROOT_CGROUPS_NETNS_AStepGivesUpOnAnAgentThatIsAwayOrRemoved,
    ROOT_CGROUPS_NETNS_AStepRunsAcrossHostsForItsOwnerAlone,
    ROOT_CGROUPS_NETNS_AStepSurvivesTheAgentThroughWhichItsClientCalls,
];

/// Starts job 1 as Ana, with two tasks. It does not wait for them, since a step does that.
fn start_gang(s: &Sandbox, flags: &str) {
    s.berth_as(ANA, &format!("submit --tasks 2 --gang hard {flags} -- sleep 600")).succeeds();
}

fn kill_job(s: &Sandbox) {
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
}

fn sorted(output: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = output.lines().collect();
    lines.sort_unstable();
    lines
}

/// Starts a step of two ranks, each of which must print a line when it is ready.
fn start_step(s: &Sandbox, script: &str) -> Background {
    let mut step = s.job(ANA, "exec --all 1", script).start();
    step.line();
    step.line();
    step
}

fn ROOT_CGROUPS_AStepNumbersItsRanksAndExitsWithTheHighestCode(s: &Sandbox) {
    let _up = s.up("");
    start_gang(s, "");
    let script = "printf '%s ' $BERTH_TASK $RANK $LOCAL_RANK; printf $WORLD_SIZE; echo e >&2; exit $((RANK * 5 % 12))";
    let ran = s.job(ANA, "exec --all --per-task 2 --label 1", script).fails(10, "3: e\n");
    assert_eq!(
        sorted(&ran.stdout()),
        ["0: 1.0 0 0 4", "1: 1.0 1 1 4", "2: 1.1 2 0 4", "3: 1.1 3 1 4"]
    );
    let mut one_task = s.job(ANA, "exec --all 1.1", "echo $BERTH_TASK $RANK $WORLD_SIZE");
    assert_eq!(one_task.succeeds(), "1.1 0 1\n");
    // The second would find no room if the first had left its ranks behind.
    for _ in 0..2 {
        let ranks = s.job(ANA, "exec --all --per-task 256 1.0", "echo").succeeds();
        assert_eq!(ranks.len(), 256);
    }
    s.job(ANA, "exec --all --kill-on-bad-exit 1", "[ $RANK = 0 ] && sleep 600; exit 3")
        .fails(3, "rank 1 exited with 3");
    s.berth_as(ANA, "exec --all 1 -- no-such-program").fails(127, "command not found");
    s.berth_as(ANA, "exec --all 1.2 -- true").fails(125, "there is no task 1.2");
    for flags in ["--per-task 2", "--all --per-task 0", "--all -t", "--label"] {
        s.berth_as(ANA, &format!("exec {flags} 1 -- true")).fails(2, "--");
    }
    s.berth_as(BEN, "exec --all 1 -- touch by-ben").fails(125, "job 1 belongs to 61000");
    assert!(!s.path("by-ben").exists());
    assert_eq!(s.berth("logs 1").succeeds(), "");
    kill_job(s);
    s.berth_as(ANA, "exec --all 1 -- true").fails(125, "job 1 is not running");
}

fn ROOT_CGROUPS_AStepsRanksAreInTheirTasksFence(s: &Sandbox) {
    let _up = s.up("");
    start_gang(s, "--gpus 1 --mem 64M");
    let script = format!("id -u; {OPEN_EACH_GPU}");
    let printed = s.job(ROOT, "exec --all --label 1", &script).succeeds();
    for (rank, task) in s.show(1)["tasks"].as_array().unwrap().iter().enumerate() {
        let label = format!("{rank}: ");
        let own: Vec<&str> = printed.lines().filter_map(|line| line.strip_prefix(&label)).collect();
        assert_eq!(own, ["61000", &access_with(&[task["gpus"][0].as_str().unwrap()])]);
    }
    s.berth_as(ANA, "exec --all 1.1 -- tail /dev/zero").fails(137, "");
    s.wait("1 --state FAILED");
    assert_eq!(s.show(1)["tasks"][1]["reason"], "MEMORY_LIMIT");
}

fn ROOT_CGROUPS_AStepPassesOnInputAndSignals(s: &Sandbox) {
    let _up = s.up("");
    start_gang(s, "");
    let script = "[ $RANK = 0 ] && exec head -c 1; wc -c";
    let counted =
        s.job(ANA, "exec --all --per-task 2 --label 1", script).given(vec![b'x'; 3_000_000]);
    assert_eq!(
        sorted(&counted.exits(0, "").stdout()),
        ["0: x", "1: 3000000", "2: 3000000", "3: 3000000"]
    );

    // A command that catches a signal keeps its children. One that dies of it takes them along.
    let script = "trap 'echo caught' USR1; sh -c 'echo; exec sleep 601' & while :; do wait; done";
    let mut step = start_step(s, script);
    step.process.signal(Signal::USR1);
    assert_eq!([step.line(), step.line()], ["caught", "caught"]);
    let children = [s.processes("sleep 601"), s.processes("sh -c echo; exec sleep 601")];
    assert!(children.iter().flatten().count() > 0);
    step.process.signal(Signal::TERM);
    step.finish().exits(143, "");
    assert!(children.iter().flatten().all(|child| child.exits()));

    let step = start_step(s, "trap 'exit 9' INT; echo; while :; do sleep 1; done");
    step.process.signal(Signal::INT);
    step.finish().exits(9, "");

    // A client inside the job would get SIGTERM with its ranks, and they must not get it twice.
    let script = "trap 'echo term' TERM; trap echo USR1; trap 'exit 0' USR2; echo
        while :; do sleep 1 & wait; done";
    let mut step = start_step(s, script);
    s.berth("kill --grace 1h 1").succeeds();
    assert_eq!([step.line(), step.line()], ["term", "term"]);
    step.process.signal(Signal::TERM);
    step.process.signal(Signal::USR1);
    assert_eq!([step.line(), step.line()], ["", ""]);
    step.process.signal(Signal::USR2);
    assert_eq!(step.finish().exits(0, "").stdout(), "");
    s.wait("1 --state KILLED");
}

const STUBBORN: &str = "trap '' HUP INT; echo; while :; do sleep 1; done";

fn ROOT_CGROUPS_AStepEndsWithItsClientAndWithItsJob(s: &Sandbox) {
    let _up = s.up("");
    start_gang(s, "");
    let other_step = start_step(s, "echo; exec sleep 601");
    let step = start_step(s, STUBBORN);
    let ranks = s.processes(&format!("sh -c {STUBBORN}"));
    kill_process_group(Pid::from_raw(step.process.pid).unwrap(), Signal::KILL).unwrap();
    step.finish();
    assert!(ranks.len() >= 2 && ranks.iter().all(|rank| rank.exits()));

    let flood = s.shell(ANA, "berth exec --all 1 -- yes unread | head -n 1").succeeds();
    assert_eq!(flood, "unread\n");
    assert!(s.processes("yes unread").iter().all(|rank| rank.exits()));

    kill_job(s);
    other_step.finish().exits(143, "");
}

fn ROOT_CGROUPS_AStepEndsIfItsClientIsKilledWhileTheMasterIsAway(s: &Sandbox) {
    let master = s.master("");
    let _agent = s.agent("");
    start_gang(s, "");
    let step = start_step(s, STUBBORN);
    let ranks = s.processes(&format!("sh -c {STUBBORN}"));
    master.crash();
    step.process.kill();
    step.finish();
    let _master = s.master("");
    assert!(ranks.len() >= 2 && ranks.iter().all(|rank| rank.exits()));
    kill_job(s);
}

fn ROOT_CGROUPS_AStepInsideItsJobSurvivesRestartsAndLosesNothing(s: &Sandbox) {
    const LINES: usize = 600_000;
    let mut master = s.master("");
    let mut agent = s.agent("");
    for gate in ["begin", "end", "printed"] {
        s.make_gate(gate);
    }
    // The test reads the step's output itself, so each restart finds both directions in mid-flow.
    let script = format!(
        "[ $BERTH_TASK_INDEX = 1 ] && exec cat end; read x <begin
         seq {LINES} | berth exec --all --label $BERTH_JOB -- sh -c 'cat; exit 7' >printed
         echo code $?; echo >end"
    );
    s.job(ANA, "submit --tasks 2 --gang hard", &script).succeeds();
    s.wait("1.0 --state TASK_RUNNING");
    s.wait("1.1 --state TASK_RUNNING");
    let mut printed = s.shell(ROOT, "cat printed").start();
    master.crash();
    s.open_gate("begin");
    master = s.master("");
    let mut counts = [0; 2];
    for total in 1..=2 * LINES {
        let line = printed.line();
        let (rank, number) = line.split_once(": ").unwrap();
        let count = &mut counts[rank.parse::<usize>().unwrap()];
        *count += 1;
        assert_eq!(number, count.to_string());
        match total {
            1 | 400_000 => {
                master.crash();
                master = s.master("");
            }
            200_000 | 600_000 => {
                agent.crash();
                agent = s.agent("");
            }
            800_000 => {
                drop((master, agent));
                master = s.master("");
                agent = s.agent("");
            }
            _ => {}
        }
    }
    assert_eq!(printed.finish().stdout(), "");
    s.wait("1 --state COMPLETED");
    assert_eq!(s.berth("logs 1.0").succeeds(), "code 7\n");
}

/// Makes one call to task 1.0 as Ana, and leaves it at its first output.
fn first_output(s: &Sandbox, request: &pb::StepRequest) -> Result<String, Code> {
    first_output_after(s, std::slice::from_ref(request))
}

fn first_output_after(s: &Sandbox, requests: &[pb::StepRequest]) -> Result<String, Code> {
    let target = pb::TunnelTarget {
        task: Some(pb::TaskId { job: 1, index: 0 }),
        method: "/berth.v1.TaskService/Step".into(),
        ..Default::default()
    };
    let wrap = |request: &pb::StepRequest| {
        let message = Some(request.encode_to_vec().into());
        let frame = pb::TunnelFrame { message, is_last: false };
        pb::TunnelRequest { target: Some(target.clone()), frame: Some(frame) }
    };
    let requests: Vec<_> = requests.iter().map(wrap).collect();
    let call = async {
        let mut master = ClientServiceClient::new(grpc::connect(s.path("master.sock"), ANA).await);
        let mut replies = master.tunnel(iter(requests).chain(pending())).await?.into_inner();
        while let Some(reply) = replies.message().await? {
            if let Some(output) = pb::StepReply::decode(reply.message).unwrap().output {
                return Ok(String::from_utf8(output.stdout).unwrap());
            }
        }
        Ok(String::new())
    };
    grpc::block_on(call).map_err(|status: Status| status.code())
}

fn ROOT_CGROUPS_AStepsRankRunsOnceAndEndsWhenAbandoned(s: &Sandbox) {
    let _up = s.up("");
    start_gang(s, "");
    s.wait("1.0 --state TASK_RUNNING");
    let command: Vec<Vec<u8>> = ["sh", "-c", "echo $$; exec sleep 601"].map(Into::into).into();
    let new_rank = |number: u128| pb::StepRequest {
        rank_id: uuid::Uuid::from_u128(number).to_string(),
        start: Some(pb::ExecStart { command: command.clone(), ..Default::default() }),
        signals: vec![0, -1, i32::MAX],
        ..Default::default()
    };
    let pid = first_output(s, &new_rank(1)).unwrap();
    assert_eq!(first_output(s, &new_rank(1)), Ok(pid));
    // The second is released before its start arrives.
    for number in [1, 2] {
        let release = pb::StepRequest { release: true, ..new_rank(number) };
        assert_eq!(first_output(s, &release), Ok(String::new()));
        assert_eq!(first_output(s, &new_rank(number)), Err(Code::NotFound));
    }
    let impatient = pb::StepRequest { reconnect_timeout_ms: Some(1), ..new_rank(3) };
    let pid = first_output(s, &impatient).unwrap();
    s.job(ANA, "exec 1", &format!("while kill -0 {}; do :; done", pid.trim())).succeeds();
    assert_eq!(first_output(s, &impatient), Err(Code::NotFound));
    assert_eq!(first_output(s, &pb::StepRequest::default()), Err(Code::InvalidArgument));
    kill_job(s);
}

fn ROOT_CGROUPS_AStepsRankRefusesOversizedRequests(s: &Sandbox) {
    let _up = s.up("");
    start_gang(s, "");
    s.wait("1.0 --state TASK_RUNNING");
    let new_rank = |script: &str, signals: usize, bytes: usize| pb::StepRequest {
        rank_id: uuid::Uuid::new_v4().to_string(),
        start: Some(pb::ExecStart {
            command: ["sh", "-c", script].map(Into::into).into(),
            ..Default::default()
        }),
        reconnect_timeout_ms: Some(1000),
        signals: vec![0; signals],
        input: Some(pb::InputChunk { data: vec![0; bytes].into(), ..Default::default() }),
        ..Default::default()
    };
    assert_eq!(first_output(s, &new_rank("echo", 1024, 256 << 10)), Ok("\n".into()));
    for oversized in [new_rank("echo", 1025, 0), new_rank("echo", 0, (256 << 10) + 1)] {
        assert_eq!(first_output(s, &oversized), Err(Code::InvalidArgument));
        let as_second = [new_rank("exec sleep 601", 0, 0), oversized];
        assert_eq!(first_output_after(s, &as_second), Err(Code::InvalidArgument));
    }
    kill_job(s);
}

fn ROOT_CGROUPS_AStepThatCannotHaveAllItsStreamsFails(s: &Sandbox) {
    let _up = s.up("");
    start_gang(s, "");
    s.wait("1.0 --state TASK_RUNNING");
    s.wait("1.1 --state TASK_RUNNING");
    grpc::block_on(async {
        let mut master = ClientServiceClient::new(grpc::connect(s.path("master.sock"), ANA).await);
        let request = pb::WatchEventsRequest { job: Some(1), after: None, follow: true };
        let mut all_but_one = Vec::new();
        for _ in 0..2047 {
            let mut events = master.watch_events(request).await.unwrap().into_inner();
            events.message().await.unwrap();
            all_but_one.push(events);
        }
        let mut step = s.berth_as(ANA, "exec --all 1 -- sleep 601");
        let ran = tokio::task::spawn_blocking(move || step.run()).await.unwrap();
        ran.exits(125, "cannot start: one user may have 2048 streams open");
    });
    assert!(s.processes("sleep 601").iter().all(|rank| rank.exits()));
    kill_job(s);
}

/// This takes the minute for which a rank waits.
fn ROOT_CGROUPS_AStepsRankEndsAfterItsClientsTaskHasDied(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("begin");
    s.make_gate("started");
    let script = "[ $BERTH_TASK_INDEX = 1 ] && exec sleep 600; read x <begin
        berth exec --all 1.1 -- sh -c 'trap \"\" TERM; echo $$ >started; exec sleep 601'";
    s.job(ANA, "submit --tasks 2", script).succeeds();
    s.wait("1.0 1.1 --state RUNNING");
    s.open_gate("begin");
    let pid = s.read("started");
    s.berth("kill --grace 0s 1.0").succeeds();
    s.berth_as(ANA, &format!("exec 1.1 -- tail -f /dev/null --pid {pid}")).succeeds();
    kill_job(s);
}

/// This takes the minute for which a client waits.
fn ROOT_CGROUPS_NETNS_AStepGivesUpOnAnAgentThatIsAwayOrRemoved(s: &Sandbox) {
    let network = Network::new(s, 3);
    let address = "10.0.0.1:7070";
    let _master = s.master(&format!("--listen {address}"));
    let join = |host, name| {
        let mut agent = s.remote_agent(name, address, &format!("--join {}", s.token("")));
        network.spawn_on(host, &mut agent).ready("registered with the master")
    };
    let _first = join(2, "a");
    s.berth_as(ANA, "submit --tasks 2 --gpus 1 --no-requeue -- sleep 600").succeeds();
    s.wait("1.0 --state RUNNING");
    let second = join(3, "b");
    s.wait("1.1 --state RUNNING");
    let mut step = s.job(ANA, "exec --all --per-task 2 1", "echo; exec sleep 601").start();
    for _rank in 0..4 {
        step.line();
    }
    second.crash();
    step.process.signal(Signal::TERM);
    let ran = step.finish().exits(143, "rank 3: gave up on task 1.1");
    assert_eq!(ran.stderr.matches("waiting for task 1.1").count(), 1, "{ran:?}");

    let mut step = s.job(ANA, "exec --all 1", "echo; read x; echo $x").start();
    step.line();
    s.berth("agents remove b").succeeds();
    step.send("still here");
    assert_eq!(step.finish().exits(125, "rank 1: task 1.1 has ended").stdout(), "still here\n");
    network.spawn_on(3, &mut s.remote_agent("b", address, "")).wait();
    s.berth("kill 1").succeeds();
    s.wait("1.0 --state KILLED");
}

fn ROOT_CGROUPS_NETNS_AStepRunsAcrossHostsForItsOwnerAlone(s: &Sandbox) {
    let network = Network::new(s, 4);
    let address = "10.0.0.1:7070";
    let _master = s.master(&format!("--listen {address}"));
    let _agents = [(2, "a"), (3, "b")].map(|(host, name)| {
        let mut agent = s.remote_agent(name, address, &format!("--join {}", s.token("")));
        network.spawn_on(host, &mut agent).ready("registered with the master")
    });
    network.on(4, || {
        s.log_in("ana", address);
        s.log_in("ben", address);
        s.remote("ana", "submit --nodes 2 -- sleep 600").succeeds();
        let hosts = s.remote("ana", "exec --all 1 -- printenv BERTH_AGENT").succeeds();
        assert_eq!(sorted(&hosts), ["a", "b"]);
        s.remote("ben", "exec --all 1 -- true").fails(125, "job 1 belongs to ana");

        let mut step = s.remote("ana", "exec --all 1 -- sh -c").arg(STUBBORN).start();
        step.line();
        step.line();
        let ranks = s.processes(&format!("sh -c {STUBBORN}"));
        step.process.kill();
        step.finish();
        assert!(ranks.len() >= 2 && ranks.iter().all(|rank| rank.exits()));
    });
    kill_job(s);
}

/// To the master, the crash of that agent looks just like the death of the client.
fn ROOT_CGROUPS_NETNS_AStepSurvivesTheAgentThroughWhichItsClientCalls(s: &Sandbox) {
    let network = Network::new(s, 3);
    let address = "10.0.0.1:7070";
    let _master = s.master(&format!("--listen {address} --trust-agents"));
    let start_agents = |flags: &dyn Fn() -> String| {
        [(2, "a"), (3, "b")].map(|(host, name)| {
            let mut agent = s.remote_agent(name, address, &flags());
            network.spawn_on(host, &mut agent).ready("registered with the master")
        })
    };
    let agents = start_agents(&|| format!("--join {}", s.token("")));
    for gate in ["gate0", "gate1", "end"] {
        s.make_gate(gate);
    }
    let script = "[ $BERTH_TASK_INDEX = 1 ] && exec cat end >/dev/null; unset BERTH_MASTER
        berth exec --all --label $BERTH_JOB -- sh -c 'echo before; read x <gate$RANK; echo after'
        echo code $?; echo >end";
    let mut run = s.job(ANA, "run --nodes 2", script).start();
    let before = [run.line(), run.line()].join("\n");
    assert_eq!(sorted(&before), ["0: before", "1: before"]);
    for agent in agents {
        agent.crash();
    }
    s.open_gate("gate0");
    let _agents = start_agents(&String::new);
    s.open_gate("gate1");
    assert_eq!(sorted(&run.finish().exits(0, "").stdout()), ["0: after", "1: after", "code 0"]);
}
