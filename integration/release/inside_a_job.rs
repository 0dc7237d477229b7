//! Steps, `forward` and `--timestamps`, where a master, an agent or an executor is the release's.

use super::binary::{
    Binary,
    Version::{Current, Released},
};
use crate::support::{CommandExt, Network, Sandbox};

crate::tests![ROOT_CGROUPS_NETNS_RELEASE_StepsAndForwardNameThePeerThatIsTooOld];

fn ROOT_CGROUPS_NETNS_RELEASE_StepsAndForwardNameThePeerThatIsTooOld(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let check = |complaint: &str| {
        s.berth("exec --all 1 -- true").fails(125, complaint).exits(125, "\n  help: ");
        s.berth("forward 1 0:8888").fails(1, complaint);
        let printed = s.berth("logs --label --timestamps 1").succeeds();
        assert_eq!(printed, "????-??-?? ??:??:??.??? 1.0: started\n");
    };
    let master = Binary::new(s, Released).master();
    let mut agent = Binary::new(s, Released).local_agent("");
    s.submit("", "echo started; sleep 600");
    s.berth("logs -f 1").start().until_line("started");
    s.wait("1 --state RUNNING");
    check("the master is an older Berth");

    drop(master);
    let _master = Binary::new(s, Current).master();
    agent.until("registered with the master");
    check("the task's agent is an older Berth");

    drop(agent);
    let _agent = s.agent("");
    check("the task was started by an older Berth");
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
}
