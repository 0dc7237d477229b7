//! The protocol is public: other programs can speak it.

use std::{
    future::ready,
    path::{Path, PathBuf},
};

use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::support::{CommandExt, Daemon, GPUS, ROOT, Sandbox, grpc, grpc_python};

crate::tests![
    ROOT_CGROUPS_GRPCIO_APythonMasterDrivesTheAgent,
    ROOT_CGROUPS_GRPCIO_APythonClientRunsAJob,
    ROOT_CGROUPS_MasterAndExecutorOfferHealthAndReflection,
];

fn ROOT_CGROUPS_GRPCIO_APythonMasterDrivesTheAgent(s: &Sandbox) {
    let _agent = Daemon::spawn(&mut s.agent_command(""));
    let mut master = s.command(ROOT, grpc_python().unwrap());
    master.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/master.py"));
    master.args([
        "--socket",
        "master.sock",
        "--gpus",
        "1",
        "--",
        "sh",
        "-c",
        "driver/nvidia-smi -L >listed",
    ]);
    let uuid = GPUS[0].1;
    let expected = format!(
        "node1 registered with 4 GPUs\nTASK_STARTING {uuid}\nTASK_RUNNING {uuid}\nTASK_FINISHED {uuid}\n"
    );
    assert_eq!(master.succeeds(), expected);
    assert_eq!(s.read("listed"), format!("GPU 0: Stand-in GPU (UUID: {uuid})\n"));
}

fn ROOT_CGROUPS_GRPCIO_APythonClientRunsAJob(s: &Sandbox) {
    let _up = s.up("");
    let client = |script: &str| {
        let mut client = s.command(ROOT, grpc_python().unwrap());
        client.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/client.py"));
        client.arg("--socket").arg(s.path("master.sock"));
        client.args(["--gpus", "1", "--", "sh", "-c", script]).run()
    };
    let listed = client("driver/nvidia-smi -L").exits(0, "job 1 is COMPLETED").stdout();
    assert_eq!(listed, format!("GPU 0: Stand-in GPU (UUID: {})\n", GPUS[0].1));
    assert!(client("echo oh >&2; exit 3").exits(1, "job 2 is FAILED").stderr.contains("oh\n"));
}

/// Lists Berth's services on that socket by reflection, and asserts that each is described and
/// healthy.
async fn check_services(socket: PathBuf) -> Vec<String> {
    let channel = grpc::connect(socket, ROOT).await;
    let mut watcher = HealthClient::new(channel.clone());
    let mut watch = watcher.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    let ask = async |request: MessageRequest| {
        let request =
            ServerReflectionRequest { host: String::new(), message_request: Some(request) };
        let mut client = ServerReflectionClient::new(channel.clone());
        let mut answers = client.server_reflection_info(tokio_stream::once(request)).await.unwrap();
        answers.get_mut().message().await.unwrap().unwrap().message_response.unwrap()
    };
    let MessageResponse::ListServicesResponse(list) =
        ask(MessageRequest::ListServices(String::new())).await
    else {
        panic!("expected a list of services");
    };
    let names: Vec<String> =
        list.service.into_iter().map(|s| s.name).filter(|n| n.starts_with("berth")).collect();
    for service in names.clone() {
        let described = ask(MessageRequest::FileContainingSymbol(service.clone())).await;
        assert!(matches!(described, MessageResponse::FileDescriptorResponse(_)));
        let health = HealthClient::new(channel.clone()).check(HealthCheckRequest { service }).await;
        assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);
    }
    tokio::select! {
        biased;
        next = watch.message() => panic!("the watch has not stayed open: {next:?}"),
        () = ready(()) => names,
    }
}

fn ROOT_CGROUPS_MasterAndExecutorOfferHealthAndReflection(s: &Sandbox) {
    let _up = s.up("");
    let mut run = s.job(ROOT, "run", "echo ready; read stop").start();
    run.line();
    let of_master = grpc::block_on(check_services(s.path("master.sock")));
    assert_eq!(
        of_master,
        ["berth.v1.ClientService", "berth.v1.AgentService", "berth.v1.IdentityService"]
    );
    s.shell(ROOT, "ln -s state/agent/live/*/executor.sock executor.sock").succeeds();
    assert_eq!(
        grpc::block_on(check_services(s.path("executor.sock"))),
        ["berth.v1.ExecutorService", "berth.v1.TaskService"]
    );
    run.finish();
}
