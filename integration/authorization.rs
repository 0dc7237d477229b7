//! Authorization on the master's socket: who may make which call, and who may see what.

use std::collections::BTreeSet;

use prost::Message;
use tonic::{Code, Request, client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

use crate::support::{
    ANA, BEN, CommandExt, Daemon, Network, ROOT, Sandbox,
    grpc::{self, pb},
};

crate::tests![
    ROOT_CGROUPS_NETNS_EachCallIsTriedAsEachKindOfCaller,
    ROOT_CGROUPS_OthersSeeAJobButNotWhatItRuns,
    ROOT_CGROUPS_AnAgentAcceptsOnlyAMasterThatRunsAsTheMasterUser,
];

/// An ordinary user who runs the master.
const OPERATOR: u32 = 63_000;

/// The admin of the job's queue, of another queue, and of all.
const LEAD: u32 = 65_000;
const OTHER_LEAD: u32 = 65_100;
const TOP_ADMIN: u32 = 65_200;
/// This is no uid: the call comes over TLS, with an agent's certificate.
const AGENT: u32 = u32::MAX;
const PORT: &str = "10.0.0.1:7070";

fn master_as_operator(s: &Sandbox, flags: &str) -> Daemon {
    Daemon::spawn(
        &mut s.berth_as(
            OPERATOR,
            &format!("master --state-dir operators --socket master.sock {flags}"),
        ),
    )
    .ready("listening")
}

/// Sends one message to a method of any kind, and returns the status that the call ends with.
async fn status_of(channel: Channel, path: &str, message: impl Message + 'static) -> Code {
    let mut client = Grpc::new(channel);
    client.ready().await.unwrap();
    let request = Request::new(tokio_stream::once(message));
    let codec = ProstCodec::<_, ()>::default();
    match client.streaming(request, path.parse().unwrap(), codec).await {
        Ok(response) if path.ends_with("Health/Watch") => drop(response),
        Ok(mut response) => loop {
            match response.get_mut().message().await {
                Ok(Some(())) => {}
                Ok(None) => break,
                Err(status) => return status.code(),
            }
        },
        Err(status) => return status.code(),
    }
    Code::Ok
}

fn ROOT_CGROUPS_NETNS_EachCallIsTriedAsEachKindOfCaller(s: &Sandbox) {
    let _network = Network::new(s, 1);
    s.write("queues.yaml", &format!("{{admins: [{TOP_ADMIN}], queues: [{{name: default, admins: [{LEAD}]}}, {{name: other, admins: [{OTHER_LEAD}]}}]}}"));
    let _master = master_as_operator(s, &format!("--queues queues.yaml --listen {PORT}"));
    drop(
        Daemon::spawn(&mut s.remote_agent("remote", PORT, &format!("--join {}", s.token(""))))
            .ready("registered"),
    );
    let _agent = s.agent(&format!("--master-user {OPERATOR}"));
    s.berth_as(ANA, "run --on node1 -- true").succeeds();
    let with_agent = &[ROOT, OPERATOR, ANA, BEN, LEAD, OTHER_LEAD, TOP_ADMIN, AGENT][..];
    let anyone = &with_agent[..7];
    let owners = &[ROOT, ANA][..];
    let owners_and_admins = &[ROOT, ANA, LEAD, TOP_ADMIN][..];
    let operators = &[ROOT, OPERATOR][..];
    let top_admins = &[ROOT, OPERATOR, TOP_ADMIN][..];
    let agents = &[ROOT, OPERATOR, AGENT][..];
    let nobody: &[u32] = &[];
    let task = Some(pb::TaskId { job: 1, index: 0 });
    let spec = pb::TaskSpec {
        command: vec![b"true".into()],
        resources: [("none".into(), 1)].into(),
        ..Default::default()
    };
    let mut tried_paths = BTreeSet::new();
    // Makes the call as each user. Those who are allowed must get the given status, by default
    // `Ok`, and all others `PermissionDenied`.
    macro_rules! try_call {
        ($path:expr, $message:expr, $allowed:expr) => {
            try_call!($path, $message, $allowed, Code::Ok)
        };
        ($path:expr, $message:expr, $allowed:expr, $answer:expr) => {
            tried_paths.insert($path.to_owned());
            for &caller in with_agent {
                let code = grpc::block_on(async {
                    let channel = match caller {
                        AGENT => {
                            grpc::connect_with(PORT, s.path("remote/agent/credentials.pem")).await
                        }
                        user => grpc::connect(s.path("master.sock"), user).await,
                    };
                    status_of(channel, $path, $message).await
                });
                let expected =
                    if $allowed.contains(&caller) { $answer } else { Code::PermissionDenied };
                assert_eq!(code, expected, "{} as {caller}", $path);
            }
        };
    }
    let submit = pb::SubmitJobRequest { task: Some(spec), ..Default::default() };
    let input = pb::WriteInputRequest {
        task,
        chunk: Some(pb::InputChunk { last: true, ..Default::default() }),
    };
    let resume = pb::ChangeAgentRequest { name: "node1".into(), change: 2, ..Default::default() };
    try_call!("/berth.v1.ClientService/SubmitJob", submit.clone(), anyone);
    try_call!("/berth.v1.ClientService/ListJobs", (), anyone);
    try_call!("/berth.v1.ClientService/GetJob", pb::GetJobRequest { job: 1 }, anyone);
    try_call!("/berth.v1.ClientService/CheckJob", submit.clone(), anyone);
    try_call!("/berth.v1.ClientService/DescribeMaster", (), anyone);
    // Each of these requests begins with the job's id. The job has ended.
    let job = pb::GetJobRequest { job: 1 };
    try_call!("/berth.v1.ClientService/GetJobSpec", job, owners);
    try_call!(
        "/berth.v1.ClientService/UpdateJob",
        job,
        owners_and_admins,
        Code::FailedPrecondition
    );
    try_call!("/berth.v1.ClientService/HoldJob", job, owners_and_admins, Code::FailedPrecondition);
    try_call!(
        "/berth.v1.ClientService/RequeueJob",
        job,
        owners_and_admins,
        Code::FailedPrecondition
    );
    try_call!("/berth.v1.ClientService/WatchEvents", (), anyone);
    try_call!("/berth.v1.ClientService/ListAgents", (), anyone);
    try_call!("/berth.v1.ClientService/ListQueues", (), anyone);
    try_call!("/berth.v1.ClientService/GetUsage", (), anyone);
    try_call!("/berth.v1.ClientService/ResumeGpu", (), top_admins, Code::FailedPrecondition);
    try_call!(
        "/berth.v1.ClientService/KillJob",
        pb::KillJobRequest { job: 1, ..Default::default() },
        owners_and_admins
    );
    try_call!(
        "/berth.v1.ClientService/ReadOutput",
        pb::ReadOutputRequest { task, ..Default::default() },
        owners
    );
    try_call!("/berth.v1.ClientService/WriteInput", input.clone(), owners);
    let start = pb::ExecStart { task, command: vec![b"true".into()], ..Default::default() };
    let exec = pb::ExecInput { start: Some(start), ..Default::default() };
    try_call!("/berth.v1.ClientService/Exec", exec.clone(), owners, Code::FailedPrecondition);
    let method = "/berth.v1.OutputService/Read".to_owned();
    let tunnel = pb::TunnelRequest {
        target: Some(pb::TunnelTarget { task, method, ..Default::default() }),
        frame: Some(pb::TunnelFrame { message: Some(Default::default()), is_last: true }),
    };
    try_call!("/berth.v1.ClientService/Tunnel", tunnel.clone(), owners);
    try_call!("/berth.v1.ClientService/ListImages", (), anyone);
    try_call!("/berth.v1.ClientService/PruneImages", (), operators);
    try_call!("/berth.v1.ClientService/ChangeAgent", resume.clone(), top_admins);
    try_call!("/berth.v1.ClientService/QuarantineGpu", (), top_admins, Code::InvalidArgument);
    try_call!("/berth.v1.ClientService/CreateReservation", (), top_admins, Code::InvalidArgument);
    try_call!(
        "/berth.v1.ClientService/DeleteReservation",
        (),
        top_admins,
        Code::FailedPrecondition
    );
    try_call!("/berth.v1.ClientService/ListReservations", (), anyone);
    try_call!("/berth.v1.ClientService/ListStandings", (), anyone);
    try_call!("/berth.v1.ClientService/ListAudit", (), anyone);
    try_call!("/berth.v1.ClientService/ReloadQueues", (), operators);
    try_call!("/berth.v1.ClientService/Backup", (), operators);
    try_call!("/berth.v1.AgentService/Session", (), agents);
    try_call!("/berth.v1.AgentService/AcceptTunnel", (), agents, Code::InvalidArgument);
    try_call!("/berth.v1.AgentService/RelayOutput", (), agents, Code::InvalidArgument);
    try_call!("/berth.v1.AgentService/RelayInput", (), agents, Code::InvalidArgument);
    try_call!("/berth.v1.AgentService/RelayExec", (), agents, Code::InvalidArgument);
    try_call!("/berth.v1.AgentService/RelayImages", (), agents, Code::NotFound);
    try_call!("/berth.v1.IdentityService/Join", (), with_agent, Code::InvalidArgument);
    let large = pb::JoinRequest { request: vec![0; 16 << 10], ..Default::default() };
    try_call!("/berth.v1.IdentityService/Join", large.clone(), with_agent, Code::OutOfRange);
    try_call!("/berth.v1.IdentityService/Renew", (), [AGENT], Code::InvalidArgument);
    try_call!("/berth.v1.IdentityService/CreateToken", (), operators);
    try_call!("/berth.v1.IdentityService/ListGrants", (), anyone);
    try_call!("/berth.v1.IdentityService/Revoke", (), anyone, Code::InvalidArgument);
    let roots = pb::RevokeRequest { which: Some(pb::revoke_request::Which::User("root".into())) };
    try_call!("/berth.v1.IdentityService/Revoke", roots.clone(), operators);
    try_call!("/grpc.health.v1.Health/Check", (), with_agent);
    try_call!("/grpc.health.v1.Health/Watch", (), with_agent);
    try_call!(
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        (),
        with_agent,
        Code::InvalidArgument
    );
    try_call!("/berth.v1.ClientService/Unheard", (), nobody);
    // The master does not serve these. An executor does, in a directory that only root can enter.
    try_call!("/berth.v1.ExecutorService/Attach", (), nobody);
    try_call!("/berth.v1.ExecutorService/FollowOutput", (), nobody);
    try_call!("/berth.v1.ExecutorService/FeedInput", (), nobody);
    try_call!("/berth.v1.ExecutorService/Exec", (), nobody);

    // Every method in the protocol must have been tried.
    for file in prost_types::FileDescriptorSet::decode(grpc::DESCRIPTORS).unwrap().file {
        for service in &file.service {
            for method in &service.method {
                let path = format!("/{}.{}/{}", file.package(), service.name(), method.name());
                // The master does not serve these either. They are reached through a tunnel.
                if ["TaskService", "OutputService", "ImageService"].contains(&service.name()) {
                    try_call!(path.as_str(), (), anyone[..0]);
                }
                assert!(tried_paths.contains(&path), "{path} has no line in this test");
            }
        }
    }
}

fn ROOT_CGROUPS_OthersSeeAJobButNotWhatItRuns(s: &Sandbox) {
    let _up = s.up("");
    let mut run = s
        .berth_as(ANA, "run --name visible --workdir secret-dir -- secret-program secret-argument");
    run.env("TOKEN", "secret-value").fails(125, "secret-dir");
    for words in
        ["ps --all", "ps --all --json", "show 1", "show 1 --json", "events", "events --json"]
    {
        let seen = s.berth_as(BEN, words).succeeds();
        assert!(seen.contains("FAILED") && !seen.contains("secret"), "{words}: {seen}");
    }
    for user in [ANA, ROOT] {
        assert_eq!(s.berth_as(user, "show --json 1").json()["command"][1], "secret-argument");
    }
    for words in ["logs 1", "logs -f 1", "kill 1"] {
        s.berth_as(BEN, words).fails(1, "job 1 belongs to 61000");
    }
}

fn ROOT_CGROUPS_AnAgentAcceptsOnlyAMasterThatRunsAsTheMasterUser(s: &Sandbox) {
    let _master = master_as_operator(s, "");
    let _agent = Daemon::spawn(&mut s.agent_command(""))
        .ready("it runs as uid 63000, which --master-user does not name");
    assert_eq!(s.berth("agents --json").succeeds(), "[]\n");
}
