//! Peers that are older, newer or wrong.

use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};
use prost::Message;

use super::{
    pb::{agent_message::Kind as FromAgent, master_message::Kind as FromMaster},
    *,
};
use crate::model::{AgentMessage, JobSpec, Kill, MasterMessage, Reason, TaskState};

const ID: &str = "11111111-1111-1111-1111-111111111111";

fn from_agent(kind: FromAgent) -> Result<AgentMessage, WireError> {
    pb::AgentMessage { kind: Some(kind) }.try_into()
}

fn least_spec() -> pb::TaskSpec {
    pb::TaskSpec { command: vec![b"true".into()], ..Default::default() }
}

fn least_launch() -> pb::Launch {
    let user = Some(pb::User { uid: Some(7), gid: Some(8), ..Default::default() });
    pb::Launch {
        attempt_id: ID.into(),
        boot_id: "boot".into(),
        user,
        spec: Some(least_spec()),
        ..Default::default()
    }
}

fn as_heard(launch: pb::Launch) -> MasterMessage {
    pb::MasterMessage { kind: Some(FromMaster::Launch(launch.into())) }.try_into().unwrap()
}

fn update(state: i32, ended: bool) -> pb::Update {
    pb::Update {
        uuid: ID.into(),
        attempt_id: ID.into(),
        state,
        ended,
        reason: 999,
        ..Default::default()
    }
}

#[test]
fn every_optional_field_of_a_launch_has_its_default() {
    let MasterMessage::Launch(launch) = as_heard(least_launch()) else { panic!("it was refused") };
    assert_eq!(
        (launch.attempt, launch.task_count, &*launch.queue, &*launch.user.name),
        (1, 1, "root.default", "7")
    );
    let spec = &launch.spec;
    assert_eq!(
        (spec.resources.to_string(), spec.workdir.to_string()),
        ("cpus:1".into(), "/".into())
    );
    assert_eq!((spec.grace, spec.umask, spec.time_limit), (Duration::from_secs(30), 0o022, None));
    assert_eq!(as_heard((*launch).clone().into()), MasterMessage::Launch(launch));
}

#[test]
fn a_launch_without_a_clear_user_fails_and_never_means_root() {
    let user = |uid, gid| Some(pb::User { uid, gid, ..Default::default() });
    for user in [None, user(None, Some(8)), user(Some(7), None), user(Some(u32::MAX), Some(8))] {
        let heard = as_heard(pb::Launch { user, ..least_launch() });
        assert!(
            matches!(&heard, MasterMessage::BadLaunch { problem, .. } if problem.contains("user")),
            "{heard:?}"
        );
    }
}

#[test]
fn an_unknown_state_is_skipped_unless_it_ends_the_attempt() {
    for state in [0, 999, pb::TaskState::TaskPending.into(), pb::TaskState::TaskUnreachable.into()]
    {
        assert!(matches!(
            decode_update(update(state, false)),
            Ok(AgentMessage::UnknownUpdate { .. })
        ));
    }
    let Ok(AgentMessage::Update(ended)) = decode_update(update(999, true)) else {
        panic!("it was lost")
    };
    assert_eq!((ended.state, ended.outcome.reason), (TaskState::Failed, None));
}

#[test]
fn a_kill_for_an_unknown_reason_still_kills() {
    let kill =
        Kill::from(&pb::Kill { reason: 999, grace_ms: Some(u64::MAX), ..Default::default() });
    assert_eq!(
        (kill.reason, kill.grace),
        (Reason::KilledByUser, Some(crate::model::units::MAX_DURATION))
    );
}

#[test]
fn unknown_fields_are_ignored_and_unknown_messages_are_refused_alone() {
    // Field 1000, holding the bytes "new".
    let newer = b"\xc2\x3e\x03new";
    let heartbeat =
        [pb::AgentMessage::from(AgentMessage::Heartbeat).encode_to_vec(), newer.into()].concat();
    let decoded = AgentMessage::try_from(pb::AgentMessage::decode(&*heartbeat).unwrap());
    assert_eq!(decoded.unwrap(), AgentMessage::Heartbeat);
    let of_agent = AgentMessage::try_from(pb::AgentMessage::decode(&newer[..]).unwrap());
    let of_master = MasterMessage::try_from(pb::MasterMessage::decode(&newer[..]).unwrap());
    assert!(matches!(
        (of_agent, of_master),
        (Err(WireError::UnknownKind), Err(WireError::UnknownKind))
    ));
}

#[test]
fn a_registration_that_makes_no_sense_names_the_field() {
    let good = || pb::Register {
        name: "a".into(),
        agent_id: "a".into(),
        boot_id: "b".into(),
        ..Default::default()
    };
    let resource = |name: &str, thousandths| {
        vec![pb::Resource { name: name.into(), thousandths, ..Default::default() }]
    };
    assert!(from_agent(FromAgent::Register(good())).is_ok());
    for (field, register) in [
        ("name", pb::Register { name: "a\n".into(), ..good() }),
        ("agent_id", pb::Register { agent_id: String::new(), ..good() }),
        ("boot_id", pb::Register { boot_id: String::new(), ..good() }),
        ("resources", pb::Register { resources: resource("gpus", 500), ..good() }),
        ("resources", pb::Register { resources: resource("cpus", u64::MAX), ..good() }),
        ("attempt_id", pb::Register { attempts: vec![Default::default()], ..good() }),
    ] {
        let error = from_agent(FromAgent::Register(register)).unwrap_err().to_string();
        assert!(error.contains(&format!("`{field}`")), "{error}");
    }
}

#[test]
fn a_job_past_a_limit_is_refused_by_the_master_too() {
    let with = |task: pb::TaskSpec| pb::SubmitJobRequest { task: Some(task), ..Default::default() };
    let amount =
        |name: &str, n| pb::TaskSpec { resources: [(name.into(), n)].into(), ..least_spec() };
    assert_eq!(JobSpec::try_from(with(least_spec())).unwrap().task_count, 1);
    for (complaint, request) in [
        ("`task` is missing", pb::SubmitJobRequest::default()),
        ("no command", with(Default::default())),
        ("1 to 10000 tasks", pb::SubmitJobRequest { task_count: 10_001, ..with(least_spec()) }),
        ("control characters", pb::SubmitJobRequest { name: "\x1b".into(), ..with(least_spec()) }),
        (
            "the limit is 1048576",
            with(pb::TaskSpec { command: vec![vec![b'x'; 1024]; 1024], ..least_spec() }),
        ),
        ("NUL", with(pb::TaskSpec { command: vec![b"a\0".into()], ..least_spec() })),
        ("NAME=value", with(pb::TaskSpec { environment: vec![b"A".into()], ..least_spec() })),
        ("absolute", with(pb::TaskSpec { workdir: b"here".into(), ..least_spec() })),
        ("0.001 cpus", with(amount("cpus", 0))),
        ("whole", with(amount("gpus", 1500))),
        ("scalar resource", with(amount("a b", 1))),
    ] {
        let error = JobSpec::try_from(request).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_is_made_of_a_damaged_launch_is_stable(damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut bytes = pb::MasterMessage::from(as_heard(least_launch())).encode_to_vec();
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        let heard = pb::MasterMessage::decode(&*bytes).ok().and_then(|wire| MasterMessage::try_from(wire).ok());
        if let Some(MasterMessage::Launch(launch)) = heard {
            prop_assert_eq!(as_heard((*launch).clone().into()), MasterMessage::Launch(launch));
        }
    }
}
