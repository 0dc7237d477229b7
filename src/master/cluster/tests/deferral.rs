//! Which updates may wait for the next commit.

use super::*;

#[test]
fn only_an_update_that_nobody_waits_for_is_deferred() {
    use TaskState::*;
    for (expects_reader, takes_input, deferred) in
        [(false, false, &[Starting, Running][..]), (true, false, &[Running]), (true, true, &[])]
    {
        let mut cluster = cluster();
        register(&mut cluster, 1, registration("a", "cpus:1"));
        let mut spec = job("cpus:1", 1);
        spec.task.expects_reader = expects_reader;
        spec.task.takes_input = takes_input;
        cluster.submit(User::root(), spec, None);
        let (session, launch) = launches(cluster.finish_batch()).remove(0);
        for state in [Starting, Running, Killing, Finished, Failed] {
            let update = Update {
                uuid: Uuid::nil(),
                attempt: launch.id,
                state,
                time: cluster.now.wall,
                outcome: Outcome::default(),
                gpus: Vec::new(),
                usage: None,
            };
            assert_eq!(cluster.can_defer(session, &update), deferred.contains(&state), "{state}");
        }
    }
}
