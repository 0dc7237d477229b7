//! Agents that become unreachable, and agents that an operator drains or removes.

use rustix::process::Signal;

use crate::{
    recovery::STATES_UP_TO_RUNNING,
    support::{ANA, CommandExt, Daemon, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_ASilentAgentsTasksAreUnreachableAndComeBack,
    ROOT_CGROUPS_AnAgentDisconnectsFromASilentMasterAndReconnects,
    ROOT_CGROUPS_ARemovedAgentThatReturnsKillsItsTasksAndExits,
    ROOT_CGROUPS_RemovingTheAgentOfUpLeavesItsMaster,
    ROOT_CGROUPS_ADrainEvictsNothingAndLastsThroughRestarts,
];

const SECOND_AGENT: &str = "--name node2 --state-dir state2 --simulate-gpus 1";

fn ROOT_CGROUPS_ASilentAgentsTasksAreUnreachableAndComeBack(s: &Sandbox) {
    let _master = s.master("--agent-timeout 500ms");
    let agent = s.agent("");
    let mut run =
        s.job(ANA, "run --gpus 1 --retries 1", "echo $BERTH_ATTEMPT; read stop; echo end").start();
    assert_eq!(run.line(), "1");
    let _spare = s.agent(SECOND_AGENT);
    agent.process.signal(Signal::STOP);
    s.wait("1.0 --state TASK_UNREACHABLE");
    // Other work goes on around it, and it is not started again.
    s.berth("run --gpus 1 -- true").succeeds();
    assert_eq!(s.berth("agents --json").json()[0]["state"], "UNREACHABLE");
    assert_eq!(s.show(1)["message"], "agent node1 is unreachable");

    agent.process.signal(Signal::CONT);
    run.send("stop");
    assert_eq!(run.finish().exits(0, "TASK_UNREACHABLE").stdout(), "end\n");
    let history = states(&s.show(1)["tasks"][0]);
    assert!(history.ends_with("TASK_UNREACHABLE TASK_RUNNING TASK_FINISHED"), "{history}");
    assert_eq!(s.show(1)["tasks"][0]["attempt"], 1);
}

fn ROOT_CGROUPS_AnAgentDisconnectsFromASilentMasterAndReconnects(s: &Sandbox) {
    let master = s.master("--agent-timeout 500ms");
    let mut agent = s.agent("");
    master.process.signal(Signal::STOP);
    agent.until("it has fallen silent");
    s.berth("ps").fails(1, "the master does not answer");
    master.process.signal(Signal::CONT);
    s.berth("run -- true").succeeds();
}

fn ROOT_CGROUPS_ARemovedAgentThatReturnsKillsItsTasksAndExits(s: &Sandbox) {
    let master = s.master("");
    let agent = s.agent("");
    let script = "echo attempt $BERTH_ATTEMPT; [ $BERTH_ATTEMPT = 2 ] || exec sleep 604";
    let mut run = s.job(ANA, "run --gpus 1", script).start();
    assert_eq!(run.line(), "attempt 1");
    let _spare = s.agent(SECOND_AGENT);
    agent.crash();
    s.berth("agents remove node1").succeeds();
    assert_eq!(run.finish().exits(0, "(AGENT_REMOVED)").stdout(), "attempt 2\n");
    assert_eq!(
        states(&s.show(1)["tasks"][0]),
        format!("{STATES_UP_TO_RUNNING} TASK_GONE {STATES_UP_TO_RUNNING} TASK_FINISHED")
    );
    s.berth("logs 1").fails(1, "agent node1, which has been removed");
    s.berth("agents drain node1").fails(1, "there is no agent named node1");

    master.crash();
    let _master = s.master("");
    s.agent_command("").fails(1, "an operator removed this agent");
    assert!(s.processes("sleep 604").is_empty());
    let _new_agent = s.agent("");
    assert_eq!(s.berth("logs 1").succeeds(), "attempt 1\nattempt 2\n");
    s.berth("run --gpus 4 -- true").succeeds();
}

fn ROOT_CGROUPS_RemovingTheAgentOfUpLeavesItsMaster(s: &Sandbox) {
    let mut up = s.up("");
    s.submit("", "[ $BERTH_ATTEMPT = 2 ] || sleep 600");
    s.wait("1 --state RUNNING");
    s.berth("agents remove node1").succeeds();
    up.until("only the master runs on");
    let _spare = s.agent(SECOND_AGENT);
    s.wait("1");
}

fn ROOT_CGROUPS_ADrainEvictsNothingAndLastsThroughRestarts(s: &Sandbox) {
    let up = s.up("");
    let mut run = s.job(ANA, "run", "echo ready; read stop; true").start();
    run.line();
    let mut drain = Daemon::spawn(s.berth("agents drain --wait node1").env("BERTH_LOG", "debug"));
    drain.until("following events");
    let waiting = s.submit("", "true");
    assert!(drain.process.is_alive());
    run.finish().exits(0, "");
    assert!(drain.wait().success());

    up.crash();
    s.set_boot_id("after-the-reboot");
    let _up = s.up("");
    assert_eq!(s.berth("agents --json").json()[0]["state"], "DRAINING");
    assert_eq!(s.show(waiting)["message"], "every agent that could fit it is draining or away");
    s.berth("agents resume node1").succeeds();
    s.wait("2");
}
