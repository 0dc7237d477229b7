//! A real master, and a scripted agent that omits fields, sends values from a later version, and
//! breaks the protocol.

mod common;

#[allow(clippy::all, dead_code)]
mod pb {
    tonic::include_proto!("berth.v1");
}

use common::Master;
use pb::{
    agent_message::Kind, agent_service_client::AgentServiceClient, master_message::Kind as Answer,
};
use serde_json::json;
use tonic::{Streaming, transport::Endpoint};

const ATTEMPT: &str = "11111111-1111-1111-1111-111111111111";
/// A state or a reason that only a later version would know.
const UNKNOWN_ENUM_VALUE: i32 = 999;

/// Opens an agent's session, sends the messages, and keeps it open. `None` is an empty message.
async fn open_session(master: &Master, kinds: Vec<Option<Kind>>) -> Streaming<pb::MasterMessage> {
    use tokio_stream::StreamExt;
    let address = format!("unix://{}", master.dir.path().join("master.sock").display());
    let channel = Endpoint::try_from(address).unwrap().connect().await;
    let messages = tokio_stream::iter(kinds)
        .map(|kind| pb::AgentMessage { kind })
        .chain(tokio_stream::pending());
    AgentServiceClient::new(channel.unwrap()).session(messages).await.unwrap().into_inner()
}

async fn next_answer(answers: &mut Streaming<pb::MasterMessage>) -> Answer {
    answers.message().await.unwrap().unwrap().kind.unwrap()
}

/// An update about `ATTEMPT`, whose UUID ends in `number`.
fn update(number: u32, state: i32, ended: bool) -> Option<Kind> {
    Some(Kind::Update(pb::Update {
        uuid: format!("{number:032}"),
        attempt_id: ATTEMPT.into(),
        state,
        ended,
        reason: UNKNOWN_ENUM_VALUE,
        ..Default::default()
    }))
}

/// MESOS-7077: an agent came back with tasks that lacked a newer field, and the master died.
#[tokio::test]
async fn the_master_adopts_an_incomplete_attempt_and_survives_bad_messages() {
    let master = Master::start_in(tempfile::tempdir().unwrap());
    let mut nameless = open_session(&master, vec![Some(Kind::Register(Default::default()))]).await;
    assert!(
        matches!(next_answer(&mut nameless).await, Answer::Refused(refused) if refused.message.contains("`name`"))
    );

    let register = pb::Register {
        name: "old".into(),
        agent_id: "old".into(),
        boot_id: "boot".into(),
        attempts: vec![pb::AttemptReport { attempt_id: ATTEMPT.into(), ..Default::default() }],
        ..Default::default()
    };
    let messages = vec![
        // An update before registration, an empty message, an empty update and a second
        // registration are all ignored.
        update(1, pb::TaskState::TaskFailed.into(), true),
        Some(Kind::Register(register.clone())),
        None,
        Some(Kind::Update(Default::default())),
        Some(Kind::Register(register)),
        update(2, UNKNOWN_ENUM_VALUE, false),
        update(3, pb::TaskState::TaskRunning.into(), false),
        update(4, UNKNOWN_ENUM_VALUE, true),
    ];
    let mut answers = open_session(&master, messages).await;
    assert!(matches!(next_answer(&mut answers).await, Answer::Registered(_)));
    assert!(matches!(next_answer(&mut answers).await, Answer::Drain(_)));
    for last_digit in ['2', '3', '4'] {
        assert!(
            matches!(next_answer(&mut answers).await, Answer::Acknowledge(receipt) if receipt.uuid.ends_with(last_digit))
        );
    }

    let job = master.json("show --json 1");
    assert_eq!(
        json!([job["queue"], job["user"], job["state"]]),
        json!(["root.default", "root", "FAILED"])
    );
    let history =
        job["tasks"][0]["history"].as_array().unwrap().iter().map(|event| &event["state"]);
    assert!(history.eq(&[
        "TASK_PENDING",
        "TASK_STAGING",
        "TASK_STARTING",
        "TASK_RUNNING",
        "TASK_FAILED"
    ]));
    assert_eq!(master.succeeds("submit -- true"), "2\n");
}
