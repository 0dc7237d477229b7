//! The tunnel from a client to an attempt: who may open one, what it reaches, and what it carries.

use std::{
    convert::Infallible,
    fs,
    path::Path,
    time::{Duration, Instant},
};

use prost::Message;
use tokio::{net::UnixListener, sync::mpsc};
use tokio_stream::{
    StreamExt,
    wrappers::{UnboundedReceiverStream, UnixListenerStream},
};
use tonic::{
    Code, Request, Response, Status, Streaming, body::Body, codegen::http, server::Grpc,
    transport::Server,
};
use tonic_prost::ProstCodec;

use crate::support::{
    ANA, BEN, CommandExt, ROOT, Sandbox,
    grpc::{
        self,
        pb::{
            self, agent_message, agent_service_client::AgentServiceClient,
            client_service_client::ClientServiceClient, master_message,
        },
    },
};

crate::tests![
    ROOT_CGROUPS_ATunnelIsForTheOwnerAndRootAlone,
    ROOT_CGROUPS_ATunnelReachesNothingThatIsForTheDaemons,
    ROOT_CGROUPS_ATunnelSaysWhyItCannotCarryACall,
    ROOT_CGROUPS_ATunnelCarriesAMethodThatNoDaemonKnows,
    ROOT_CGROUPS_ATunnelThroughAnOlderAgentRefusesNewMethods,
    ROOT_CGROUPS_AStalledTunnelDelaysNothingElse,
    ROOT_CGROUPS_AReaderThatLeavesItsTunnelReleasesTheTask,
];

const EXEC: &str = "/berth.v1.TaskService/Exec";
const FEED_INPUT: &str = "/berth.v1.TaskService/FeedInput";
const READ_OUTPUT: &str = "/berth.v1.OutputService/Read";
const NEW_METHOD: &str = "/berth.v1.TaskService/NotInventedYet";

/// A client's end of a tunnel. Its connection stays open when the tunnel is dropped.
struct Tunnel {
    requests: mpsc::UnboundedSender<pb::TunnelRequest>,
    replies: Streaming<pb::TunnelReply>,
}

impl Tunnel {
    /// Every caller claims to be root, in the metadata that executors trust.
    async fn open(
        s: &Sandbox,
        user: u32,
        target: pb::TunnelTarget,
        first: pb::TunnelFrame,
    ) -> Result<Self, Status> {
        let mut master = ClientServiceClient::new(grpc::connect(s.path("master.sock"), user).await);
        let (requests, stream) = mpsc::unbounded_channel();
        requests.send(pb::TunnelRequest { target: Some(target), frame: Some(first) }).unwrap();
        let mut request = Request::new(UnboundedReceiverStream::new(stream));
        request.metadata_mut().insert("berth-caller-uid", ROOT.into());
        let replies = master.tunnel(request).await?.into_inner();
        tokio::spawn(async move {
            let _connection = master;
            std::future::pending::<()>().await
        });
        Ok(Self { requests, replies })
    }

    fn send(&self, frame: pb::TunnelFrame) {
        self.requests.send(pb::TunnelRequest { target: None, frame: Some(frame) }).unwrap();
    }

    async fn reply<T: Message + Default>(&mut self) -> Result<Option<T>, Status> {
        Ok(self.replies.message().await?.map(|reply| T::decode(reply.message).unwrap()))
    }
}

/// That method of the latest attempt of job 1.
fn target(method: &str) -> pb::TunnelTarget {
    let task = Some(pb::TaskId { job: 1, index: 0 });
    pb::TunnelTarget { task, method: method.into(), ..Default::default() }
}

fn frame(message: impl Message) -> pb::TunnelFrame {
    pb::TunnelFrame { message: Some(message.encode_to_vec().into()), is_last: false }
}

fn last_frame(message: impl Message) -> pb::TunnelFrame {
    pb::TunnelFrame { is_last: true, ..frame(message) }
}

fn exec_of(script: &str) -> pb::TunnelFrame {
    let command = ["sh", "-c", script].map(Into::into).into();
    let start = Some(pb::ExecStart { command, ..Default::default() });
    frame(pb::ExecInput { start, ..Default::default() })
}

/// The code with which a call ends.
fn code_of(s: &Sandbox, user: u32, target: pb::TunnelTarget, first: pb::TunnelFrame) -> Code {
    let call = async {
        let mut tunnel = Tunnel::open(s, user, target, first).await?;
        while tunnel.reply::<()>().await?.is_some() {}
        Ok::<(), Status>(())
    };
    grpc::block_on(call).map_or_else(|status| status.code(), |()| Code::Ok)
}

/// Starts job 1 as Ana. It prints a line, and runs `then` once the gate is opened.
fn start_job(s: &Sandbox, then: &str) {
    s.make_gate("gate");
    s.job(ANA, "submit", &format!("echo started; read go <gate; {then}")).succeeds();
    s.wait("1.0 --state TASK_RUNNING");
}

fn finish_job(s: &Sandbox) {
    s.open_gate("gate");
    s.wait("1 --state COMPLETED");
}

fn ROOT_CGROUPS_ATunnelIsForTheOwnerAndRootAlone(s: &Sandbox) {
    let _up = s.up("");
    start_job(s, "true");
    for (user, code) in [(ANA, Code::Ok), (ROOT, Code::Ok), (BEN, Code::PermissionDenied)] {
        assert_eq!(code_of(s, user, target(READ_OUTPUT), last_frame(())), code);
        assert_eq!(code_of(s, user, target(FEED_INPUT), last_frame(())), code);
        assert_eq!(code_of(s, user, target(EXEC), exec_of(&format!("touch by-{user}"))), code);
        assert_eq!(s.path(&format!("by-{user}")).exists(), code == Code::Ok);
    }
    assert_eq!(code_of(s, BEN, target(NEW_METHOD), last_frame(())), Code::PermissionDenied);
    finish_job(s);
}

fn ROOT_CGROUPS_ATunnelReachesNothingThatIsForTheDaemons(s: &Sandbox) {
    let _up = s.up("");
    start_job(s, "true");
    let kill = pb::ExecutorOrder { kind: Some(pb::executor_order::Kind::Kill(Default::default())) };
    for method in [
        "/berth.v1.ExecutorService/Attach",
        "/berth.v1.ExecutorService/FollowOutput",
        "/berth.v1.ExecutorService/Exec",
        "/berth.v1.ImageService/Describe",
        "/grpc.health.v1.Health/Check",
        "/berth.v1.TaskService/../berth.v1.ExecutorService/Attach",
        "/berth.v1.TaskService/%2e%2e",
        "/berth.v1.TaskService/",
        &format!("/berth.v1.TaskService/{}", "A".repeat(1 << 20)),
        "",
    ] {
        for user in [ANA, ROOT] {
            let code = code_of(s, user, target(method), last_frame(kill.clone()));
            assert_eq!(code, Code::PermissionDenied, "{method:.80}");
        }
    }
    finish_job(s);
}

fn ROOT_CGROUPS_ATunnelSaysWhyItCannotCarryACall(s: &Sandbox) {
    let code = |target| code_of(s, ANA, target, last_frame(()));
    let running_task = || pb::TunnelTarget { must_be_running: true, ..target(EXEC) };
    let _master = s.master("");
    assert_eq!(code(target(READ_OUTPUT)), Code::NotFound);
    assert_eq!(code(pb::TunnelTarget { task: None, ..target(EXEC) }), Code::InvalidArgument);

    s.make_gate("gate");
    s.job(ANA, "submit", "read go <gate").succeeds();
    assert_eq!(code(target(READ_OUTPUT)), Code::FailedPrecondition);
    assert_eq!(code(running_task()), Code::FailedPrecondition);

    let agent = s.agent("");
    s.wait("1.0 --state TASK_RUNNING");
    assert_eq!(code(target(NEW_METHOD)), Code::Unimplemented);
    assert_eq!(code(pb::TunnelTarget { attempt: 2, ..target(READ_OUTPUT) }), Code::NotFound);
    let no_request = pb::TunnelFrame { message: None, is_last: true };
    assert_eq!(code_of(s, ANA, target(READ_OUTPUT), no_request), Code::InvalidArgument);
    let malformed = pb::TunnelFrame { message: Some(vec![0xff].into()), is_last: true };
    assert_eq!(code_of(s, ANA, target(READ_OUTPUT), malformed), Code::Internal);

    let executor = s.executors().remove(0);
    finish_job(s);
    assert!(executor.exits());
    assert_eq!(code(running_task()), Code::FailedPrecondition);
    assert_eq!(code(target(FEED_INPUT)), Code::Aborted);
    assert_eq!(code(target(READ_OUTPUT)), Code::Ok);

    drop(agent);
    assert_eq!(code(target(READ_OUTPUT)), Code::Unavailable);
}

/// A call as the stand-in for a newer executor has received it.
struct ReceivedCall {
    path: String,
    caller_uid: String,
    requests: Streaming<Vec<u8>>,
    replies: mpsc::UnboundedSender<Result<Vec<u8>, Status>>,
}

/// Listens at `socket`, and hands every call to the test.
fn serve_any_method(socket: &Path) -> mpsc::UnboundedReceiver<ReceivedCall> {
    let (sender, calls) = mpsc::unbounded_channel();
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let sender = sender.clone();
        let path = request.uri().path().to_owned();
        let handler = tower::service_fn(move |request: Request<Streaming<Vec<u8>>>| {
            let caller_uid = request.metadata().get("berth-caller-uid").unwrap();
            let caller_uid = caller_uid.to_str().unwrap().to_owned();
            let (replies, stream) = mpsc::unbounded_channel();
            let requests = request.into_inner();
            sender.send(ReceivedCall { path: path.clone(), caller_uid, requests, replies }).ok();
            std::future::ready(Ok(Response::new(UnboundedReceiverStream::new(stream))))
        });
        async move {
            let mut server = Grpc::new(ProstCodec::<Vec<u8>, Vec<u8>>::default());
            Ok::<_, Infallible>(server.streaming(handler, request).await)
        }
    });
    let connections = UnixListenerStream::new(UnixListener::bind(socket).unwrap());
    tokio::spawn(Server::builder().serve_with_incoming(service, connections));
    calls
}

fn ROOT_CGROUPS_ATunnelCarriesAMethodThatNoDaemonKnows(s: &Sandbox) {
    let _up = s.up("");
    start_job(s, "true");
    // The agent keeps its connection to the real executor, and dials anew for each tunnel.
    let socket = s.live_attempt().join("executor.sock");
    fs::rename(&socket, s.path("real.sock")).unwrap();
    grpc::block_on(async {
        let mut calls = serve_any_method(&socket);
        let mut open = async |first| {
            let tunnel = Tunnel::open(s, ANA, target(NEW_METHOD), first).await.unwrap();
            let call = calls.recv().await.unwrap();
            assert_eq!((call.path.as_str(), &call.caller_uid), (NEW_METHOD, &ANA.to_string()));
            (tunnel, call)
        };
        let messages = [Vec::new(), b"small".to_vec(), vec![7; 3 << 20]];

        // A single request, of any size.
        for message in &messages {
            let (mut tunnel, mut call) = open(last_frame(message.clone())).await;
            assert!(call.requests.message().await.unwrap().as_ref() == Some(message));
            assert_eq!(call.requests.message().await.unwrap(), None);
            drop(call);
            assert_eq!(tunnel.reply::<()>().await.unwrap(), None);
        }

        // Streams both ways, replies after the last request, and the service's own status.
        let (mut tunnel, mut call) = open(pb::TunnelFrame::default()).await;
        for message in &messages {
            tunnel.send(frame(message.clone()));
            assert!(call.requests.message().await.unwrap().as_ref() == Some(message));
        }
        tunnel.send(pb::TunnelFrame { message: None, is_last: true });
        assert_eq!(call.requests.message().await.unwrap(), None);
        for message in &messages {
            call.replies.send(Ok(message.clone())).unwrap();
            assert!(tunnel.reply::<Vec<u8>>().await.unwrap().as_ref() == Some(message));
        }
        call.replies.send(Err(Status::already_exists("the port is taken"))).unwrap();
        let status = tunnel.reply::<()>().await.unwrap_err();
        assert_eq!((status.code(), status.message()), (Code::AlreadyExists, "the port is taken"));

        // A client that leaves cancels the call, whether or not it has sent its last request.
        for first in [frame(()), last_frame(())] {
            let (tunnel, call) = open(first).await;
            drop(tunnel);
            call.replies.closed().await;
        }

        // So does one that sends more than gRPC's limit.
        let (mut tunnel, call) = open(frame(())).await;
        tunnel.send(frame(vec![7; 5 << 20]));
        assert_eq!(tunnel.reply::<()>().await.unwrap_err().code(), Code::OutOfRange);
        call.replies.closed().await;
    });
    fs::rename(s.path("real.sock"), &socket).unwrap();
    finish_job(s);
}

fn ROOT_CGROUPS_ATunnelThroughAnOlderAgentRefusesNewMethods(s: &Sandbox) {
    let _master = s.master("");
    let attempt_id = "11111111-1111-1111-1111-111111111111".to_owned();
    let register = pb::Register {
        name: "old".into(),
        agent_id: "old".into(),
        boot_id: "boot".into(),
        attempts: vec![pb::AttemptReport { attempt_id: attempt_id.clone(), ..Default::default() }],
        ..Default::default()
    };
    let state = pb::TaskState::TaskRunning.into();
    let running = pb::Update { uuid: attempt_id.clone(), attempt_id, state, ..Default::default() };
    let kinds = [agent_message::Kind::Register(register), agent_message::Kind::Update(running)];
    let messages = tokio_stream::iter(kinds).map(|kind| pb::AgentMessage { kind: Some(kind) });
    grpc::block_on(async {
        let mut master = AgentServiceClient::new(grpc::connect(s.path("master.sock"), ROOT).await);
        let session = master.session(messages.chain(tokio_stream::pending())).await;
        let mut orders = session.unwrap().into_inner().map(|order| order.unwrap().kind.unwrap());
        while !matches!(orders.next().await.unwrap(), master_message::Kind::Acknowledge(_)) {}

        let mut tunnel = Tunnel::open(s, ROOT, target(NEW_METHOD), frame(())).await.unwrap();
        let status = tunnel.reply::<()>().await.unwrap_err();
        assert_eq!(status.code(), Code::Unimplemented);
        assert!(status.message().contains("upgrade that agent"), "{status}");

        let _tunnel = Tunnel::open(s, ROOT, target(EXEC), exec_of("true")).await.unwrap();
        assert!(matches!(orders.next().await.unwrap(), master_message::Kind::OpenExec(_)));
    });
}

fn ROOT_CGROUPS_AStalledTunnelDelaysNothingElse(s: &Sandbox) {
    const FLOOD_BYTES: usize = 64 << 20;
    let _up = s.up("");
    start_job(s, "true");
    let script = format!("echo; head -c {FLOOD_BYTES} /dev/zero; touch flooded");
    let mut flood = s.job(ANA, "exec 1", &script).start();
    flood.line();
    for _ in 0..3 {
        assert_eq!(s.berth_as(ANA, "run -- echo other job").succeeds(), "other job\n");
        assert_eq!(s.berth_as(ANA, "exec 1 -- echo same task").succeeds(), "same task\n");
    }
    assert!(!s.path("flooded").exists(), "the flood was buffered, and not held back");
    assert_eq!(flood.finish().exits(0, "").bytes.len(), FLOOD_BYTES);
    finish_job(s);
}

fn ROOT_CGROUPS_AReaderThatLeavesItsTunnelReleasesTheTask(s: &Sandbox) {
    /// How long the executor waits for a reader that was cut off.
    const READER_RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
    let _up = s.up("--max-output 1M");
    start_job(s, "head -c 16M /dev/zero");
    let range = pb::OutputRange { follow: true, hold: true, ..Default::default() };
    let left = grpc::block_on(async {
        let mut tunnel =
            Tunnel::open(s, ANA, target(READ_OUTPUT), last_frame(range)).await.unwrap();
        let piece: pb::OutputPiece = tunnel.reply().await.unwrap().unwrap();
        assert_eq!(piece.data, "started\n");
        Instant::now()
    });
    finish_job(s);
    assert!(left.elapsed() < READER_RECONNECT_TIMEOUT);
}
