use super::*;
use crate::model::Resources;

fn amounts(text: &str) -> Quantities {
    text.parse::<Resources>().unwrap().total()
}

fn node<'a>(name: &'a str, capacity: &'a Quantities, free: &str) -> Node<'a> {
    Node {
        name,
        capacity,
        attainable: capacity.clone(),
        free: amounts(free),
        takes_tasks: true,
        tasks: 0,
    }
}

fn why(pass: &Pass, wanted: &str) -> String {
    pass.explain(&amounts(wanted)).unwrap().to_string()
}

#[test]
fn a_later_task_gets_only_what_a_waiting_one_does_not_need() {
    let capacity = amounts("cpus:8;gpus:4");
    let mut pass = Pass::new([node("a", &capacity, "cpus:7;gpus:3")].into_iter());
    assert_eq!(why(&pass, "cpus:1;gpus:4"), "waiting for 4 gpus: a has 3 of 4 free");
    assert_eq!(pass.place(1, &amounts("cpus:1;gpus:4")), None);
    assert_eq!(why(&pass, "cpus:1;gpus:1"), "waiting behind job 1, which came first");
    assert_eq!(pass.place(2, &amounts("cpus:1;gpus:1")), None);
    assert_eq!(pass.place(3, &amounts("cpus:5")), Some("a"));
    assert!(pass.is_exhausted());
}

#[test]
fn a_task_that_fits_nowhere_holds_up_no_other() {
    let (many_cpus, many_gpus) = (amounts("cpus:64;gpus:1"), amounts("cpus:8;gpus:4"));
    let nodes = [node("a", &many_cpus, "cpus:64;gpus:1"), node("b", &many_gpus, "cpus:8;gpus:4")];
    let mut pass = Pass::new(nodes.into_iter());
    let expected = "no agent can fit it: it needs 2 gpus, and the most on offer is 1";
    assert_eq!(why(&pass, "cpus:16;gpus:2"), expected);
    assert_eq!(pass.place(1, &amounts("cpus:16;gpus:2")), None);
    assert_eq!(pass.place(2, &amounts("cpus:8;gpus:4")), Some("b"));
}

#[test]
fn an_agent_that_takes_no_tasks_gets_none() {
    let capacity = amounts("cpus:1");
    let mut pass =
        Pass::new([Node { takes_tasks: false, ..node("a", &capacity, "cpus:1") }].into_iter());
    assert_eq!(pass.explain(&capacity), Some(Wait::AgentsAway));
    assert_eq!(pass.place(1, &capacity), None);
    assert_eq!(Pass::new([].into_iter()).explain(&capacity), Some(Wait::NoAgents));
}

#[test]
fn an_agent_takes_only_so_many_tasks_however_small() {
    let (capacity, tiny) = (amounts("cpus:8"), amounts("cpus:0.001"));
    let mut pass = Pass::new([node("a", &capacity, "cpus:8")].into_iter());
    assert_eq!((0..2000).map_while(|_| pass.place(1, &tiny)).count(), 1000);
    assert_eq!(why(&pass, "cpus:0.001"), "a runs 1000 tasks, which is the most");
}
