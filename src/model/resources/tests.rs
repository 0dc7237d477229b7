use std::collections::BTreeSet;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn total(text: &str) -> Quantities {
    text.parse::<Resources>().unwrap().total()
}

fn ports(text: &str) -> Ports {
    text.parse().unwrap()
}

#[test]
fn reads_scalars_and_ranges() {
    let resources: Resources = "cpus:45.55;ports:[10000-20000, 30000-50000]".parse().unwrap();
    assert_eq!(resources.total().get("cpus").thousandths(), 45_550);
    assert_eq!(resources.all_ports().ranges(), [(10000, 20000), (30000, 50000)]);
}

#[test]
fn a_star_is_no_reservation() {
    assert_eq!("cpus(*):0.9; mem(*):878".parse::<Resources>(), "cpus:0.9;mem:878".parse());
}

#[test]
fn memory_takes_a_unit() {
    assert_eq!("mem:4G;mem(a):512MiB".parse::<Resources>(), "mem:4096;mem(a):512".parse());
}

#[test]
fn entries_add_up_and_round_to_thousandths() {
    for (text, expected) in [
        ("cpus:1;cpus:2;", "cpus:3"),
        ("cpus:1.5011", "cpus:1.501"),
        ("cpus:1.5015", "cpus:1.502"),
        ("cpus:1e3", "cpus:1000"),
        ("cpus:25E-2", "cpus:0.25"),
        ("cpus:.0005", "cpus:0.001"),
        (" cpus : 2 ;\r\n", "cpus:2"),
    ] {
        assert_eq!(total(text).to_string(), expected);
    }
}

#[test]
fn each_bad_entry_is_named() {
    for entry in [
        "cpus(role1)",
        "cpus(role1:1",
        "cpus:-1",
        "cpus:nan",
        "cpus:inf",
        "cpus:0.00001",
        "cpus:1 2",
        "ports:[10-5]",
        "ports:5",
        "disks:{sda1}",
        "cpus:",
        ":1",
        "cpus():1",
        "cpus:[1-2]",
        "cpus:1e400",
        "cpus:1,mem:2",
        "mem:4X",
        "cpus:4G",
        "gpus:0.5",
        "GPUS:1",
        "ports:[1-70000]",
        "ports(a):[85-95]",
    ] {
        let error = format!("ports:[80-90];{entry};mem:1").parse::<Resources>().unwrap_err();
        assert!(error.to_string().contains(&format!("`{entry}`")), "{error}");
    }
}

#[test]
fn a_hundred_thousand_additions_are_undone_exactly() {
    let start = total("cpus:0.1");
    let step = total("cpus:1.001");
    let mut sum = start.clone();
    (0..100_000).for_each(|_| sum.add(&step));
    assert_eq!(sum, total("cpus:100100.1"));
    (0..100_000).for_each(|_| sum.subtract(&step).unwrap());
    assert_eq!(sum, start);
}

#[test]
fn ranges_merge_and_split() {
    assert_eq!(ports("[4-6, 7-7, 9-10, 9-11]").to_string(), "[4-7, 9-11]");
    assert_eq!(ports("[3-8]").without(&ports("[5-6]")).unwrap().to_string(), "[3-4, 7-8]");
}

#[test]
fn taking_more_than_is_there_is_an_error_and_changes_nothing() {
    let mut present = total("cpus:1;mem:5");
    let error = present.subtract(&total("cpus:1;mem:5.001")).unwrap_err();
    assert_eq!(error.to_string(), "cannot take 5.001 mem from 5");
    assert_eq!(present, total("cpus:1;mem:5"));
    assert!(ports("[3-8]").without(&ports("[8-9]")).is_err());
}

fn quantities() -> impl Strategy<Value = Quantities> {
    let entry = (prop::sample::select(vec!["cpus", "mem", "disk"]), 0..10_000_000u64);
    prop::collection::vec(entry, 0..4).prop_map(|entries| {
        entries.into_iter().map(|(name, n)| (name, Scalar::from_thousandths(n).unwrap())).collect()
    })
}

fn port_set() -> impl Strategy<Value = BTreeSet<u16>> {
    prop::collection::btree_set(prop_oneof![0..12u16, 65528..=65535u16], 0..16)
}

fn ports_of<'a>(set: impl IntoIterator<Item = &'a u16>) -> Ports {
    Ports::from_ranges(set.into_iter().map(|&port| (port, port)).collect()).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_is_added_comes_off_exactly_in_any_order(
        (added, shuffled) in prop::collection::vec(quantities(), 0..30)
            .prop_flat_map(|added| (Just(added.clone()), Just(added).prop_shuffle()))
    ) {
        let mut used = Quantities::default();
        added.iter().for_each(|task| used.add(task));
        shuffled.iter().for_each(|task| used.subtract(task).unwrap());
        prop_assert_eq!(used, Quantities::default());
    }

    #[test]
    fn amounts_survive_being_written_and_read(amounts in quantities()) {
        prop_assert_eq!(total(&amounts.to_string()), amounts);
    }

    #[test]
    fn ranges_behave_as_sets(a in port_set(), b in port_set()) {
        let union = ports_of(&a).union(&ports_of(&b));
        prop_assert_eq!(&union, &ports_of(a.union(&b)));
        prop_assert_eq!(union.without(&ports_of(&b)).unwrap(), ports_of(a.difference(&b)));
        prop_assert_eq!(ports_of(&a).without(&ports_of(&b)).is_ok(), b.is_subset(&a));
    }

    #[test]
    fn any_text_is_read_or_refused_by_entry(text in "(cpus|ports|[()*:;,.eE \\[\\]é-]|[0-9]{1,20}){0,12}") {
        if let Err(error) = text.parse::<Resources>() {
            prop_assert!(text.contains(&error.entry));
        }
    }
}
