//! What callers learn from a master that does not lead, over real sockets and TLS.

use std::{io, sync::Arc};

use tempfile::TempDir;
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream, UnixListener},
    sync::watch,
    task::JoinSet,
};
use tokio_rustls::{TlsConnector, rustls::ClientConfig};

use crate::{
    master::{
        certificate_authority::{Authority, AuthorityRecord},
        leader_state::{LeaderState, Role, Standby},
        store::etcd::Outage,
    },
    rpc::{
        Address, CodedError, ErrorCode, Route, Token,
        pb::{self, client_service_client::ClientServiceClient},
        tls, transport,
    },
};

/// The listeners of a standby. They stop when this is dropped.
struct TestStandby {
    address: String,
    dir: TempDir,
    _state: watch::Sender<LeaderState>,
    _listeners: JoinSet<()>,
}

impl TestStandby {
    async fn start(authority: &Arc<Authority>, standby: Standby) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let socket = UnixListener::bind(dir.path().join("master.sock")).unwrap();
        let port = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = port.local_addr().unwrap().to_string();
        let authority = Some(authority.clone());
        let state = watch::Sender::new(LeaderState { role: Role::Standby(standby), authority });
        let mut listeners = JoinSet::new();
        listeners.spawn(super::run(socket, Some(port), state.subscribe()));
        Self { address, dir, _state: state, _listeners: listeners }
    }

    async fn error_over_tcp(&self, config: Arc<ClientConfig>) -> io::Error {
        tls::connect(&self.address, config, || ()).await.err().unwrap()
    }
}

fn new_authority() -> Arc<Authority> {
    Authority::new(AuthorityRecord::generate().unwrap()).unwrap()
}

fn client_config(authority: &Authority) -> Arc<ClientConfig> {
    tls::client_config(authority.pin, None).unwrap()
}

/// Offers only the protocols of a version that predates error codes.
fn older_client_config(authority: &Authority) -> Arc<ClientConfig> {
    let mut config = ClientConfig::clone(&client_config(authority));
    config.alpn_protocols = vec![b"h2".into(), b"berth-standby".into()];
    Arc::new(config)
}

fn following(address: &str) -> Standby {
    Standby::Following { leader_address: Some(address.to_owned()) }
}

fn etcd_is_down() -> Standby {
    Standby::EtcdUnavailable(Outage::from("it is silent"))
}

#[tokio::test]
async fn a_standby_gives_the_same_code_in_either_format_of_its_notice() {
    let authority = new_authority();
    let without_address = Standby::Following { leader_address: None };
    for standby in [Standby::Electing, following("a:1"), without_address, etcd_is_down()] {
        let master = TestStandby::start(&authority, standby.clone()).await;
        for config in [client_config(&authority), older_client_config(&authority)] {
            let error = master.error_over_tcp(config).await;
            assert_eq!(CodedError::in_sources(&error), Some(&standby.to_error()));
        }
    }
}

#[tokio::test]
async fn an_older_caller_is_sent_text_alone_and_a_current_one_a_code() {
    let authority = new_authority();
    let master = TestStandby::start(&authority, following("a:1")).await;
    let read_notice = async |config| {
        let stream = TcpStream::connect(&master.address).await.unwrap();
        let name = tls::MASTER_NAME.try_into().unwrap();
        let mut stream = TlsConnector::from(config).connect(name, stream).await.unwrap();
        let mut notice = Vec::new();
        stream.read_to_end(&mut notice).await.unwrap();
        notice
    };
    let text = read_notice(older_client_config(&authority)).await;
    assert_eq!(text, b"it stands by for the master at a:1");

    let protobuf = read_notice(client_config(&authority)).await;
    let notice: pb::StandbyNotice = prost::Message::decode(&*protobuf).unwrap();
    let error = notice.error.unwrap();
    assert_eq!((error.code(), &*error.leader_address), (pb::ErrorCode::Standby, "a:1"));
}

#[tokio::test]
async fn a_caller_follows_a_standby_to_the_address_that_it_gives() {
    let authority = new_authority();
    let target = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let standby = following(&target.local_addr().unwrap().to_string());
    let master = TestStandby::start(&authority, standby).await;
    let route = Route {
        address: Address::Hosts(vec![master.address.clone()]),
        credentials: master.dir.path().join("login.pem"),
        master_uid: None,
    };
    let token = Token::new(authority.pin);
    let key = rcgen::KeyPair::generate().unwrap();
    tokio::select! {
        biased;
        accepted = target.accept() => drop(accepted.unwrap()),
        joined = route.join(&token, &key, None) => panic!("it was not followed: {joined:?}"),
    }
}

#[tokio::test]
async fn a_call_on_the_socket_fails_with_a_code_while_etcd_is_down() {
    let master = TestStandby::start(&new_authority(), etcd_is_down()).await;
    let channel = transport::dial(master.dir.path().join("master.sock")).await.unwrap();
    let request = pb::SubmitJobRequest::default();
    let status = ClientServiceClient::new(channel).submit_job(request).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::Unavailable);
    assert_eq!(status.message(), "this master does not lead: it cannot use etcd: it is silent");

    let reworded =
        tonic::Status::with_metadata(status.code(), "reworded", status.metadata().clone());
    assert_eq!(CodedError::in_status(&reworded).unwrap().code, ErrorCode::EtcdUnavailable);
}

#[tokio::test]
async fn a_call_that_has_to_reconnect_fails_with_the_standbys_code() {
    let authority = new_authority();
    let master = TestStandby::start(&authority, etcd_is_down()).await;
    let address = master.address.clone();
    let config = client_config(&authority);
    let connector = tower::service_fn(move |_| {
        let address = address.clone();
        let config = config.clone();
        async move { tls::connect(&address, config, || ()).await.map(hyper_util::rt::TokioIo::new) }
    });
    // A lazy channel connects within the call, as one does whose connection has broken.
    let channel = transport::endpoint().connect_with_connector_lazy(connector);
    let request = pb::SubmitJobRequest::default();
    let status = ClientServiceClient::new(channel).submit_job(request).await.unwrap_err();
    assert_eq!(CodedError::in_status(&status), Some(etcd_is_down().to_error()));
}

#[tokio::test]
async fn a_master_of_another_cluster_is_refused() {
    let master = TestStandby::start(&new_authority(), Standby::Electing).await;
    let error = master.error_over_tcp(client_config(&new_authority())).await;
    assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
    assert_eq!(error.to_string(), "its certificate is from another cluster's authority");
}

#[tokio::test]
async fn a_leader_that_dies_is_said_to_have_hung_up() {
    let authority = new_authority();
    let port = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = port.local_addr().unwrap().to_string();
    let accept = async {
        let (stream, _) = port.accept().await.unwrap();
        let mut stream = authority.leader_acceptor.accept(stream).await.unwrap();
        tokio::io::AsyncWriteExt::write_all(&mut stream, b"first bytes").await.unwrap();
        // Dropping the stream closes it without TLS's `close_notify`.
    };
    let (stream, ()) =
        tokio::join!(tls::connect(&address, client_config(&authority), || ()), accept);
    let error = stream.unwrap().read_to_end(&mut Vec::new()).await.unwrap_err();
    assert_eq!(error.to_string(), "it has hung up");
}
