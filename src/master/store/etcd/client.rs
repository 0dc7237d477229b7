//! An etcd client that fails over from one member of the cluster to the next.

use std::{
    error::Error,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    net::TcpStream,
    runtime::{Builder, Handle},
    sync::oneshot,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    },
};
use tokio_stream::StreamExt;
use tonic::{Code, Request, Response, Status, Streaming, transport::Channel};

use super::{
    EtcdError, Outage, OutageKind,
    error_strings::{is_denial, is_no_space},
    pb::{
        self, kv_client::KvClient, lease_client::LeaseClient, operation::Kind,
        watch_client::WatchClient,
    },
};
use crate::rpc::{
    TlsStream, split_host_port, tls,
    transport::{self, Io},
};

const FULL_HELP: &str = "help: run `etcdctl compact`, `etcdctl defrag` and `etcdctl alarm disarm`";
const NEVER_REACHED_HELP: &str =
    "help: check that etcd runs there, the URL's scheme, --etcd-ca and --etcd-cert";

#[derive(Clone)]
pub struct Config {
    pub urls: Vec<String>,
    /// Begins every key of this cluster, and ends with `/`.
    pub prefix: String,
    /// The certificate of the authority that signed etcd's.
    pub authority: Option<PathBuf>,
    /// This master's client certificate, and its key.
    pub certificate: Option<(PathBuf, PathBuf)>,
    pub lease: Duration,
    /// etcd's `--quota-backend-bytes`, which it does not report before version 3.6.
    pub quota: u64,
}

#[derive(Clone)]
struct Member {
    url: String,
    address: String,
    tls: Option<(ServerName<'static>, Arc<ClientConfig>)>,
}

/// The member that calls go to.
#[derive(Clone, Default)]
struct CurrentMember {
    /// How often the client has moved on to the next member.
    failovers: usize,
    /// `None` until a call to this member has succeeded.
    channel: Option<Channel>,
}

#[derive(Clone)]
pub struct Etcd {
    pub config: Config,
    members: Vec<Member>,
    current: Arc<Mutex<CurrentMember>>,
    has_answered: Arc<AtomicBool>,
    /// The id of the lease that was last asked for, or 0.
    lease: Arc<AtomicI64>,
    /// Runs on its own thread, so that a flood of callers cannot delay the lease's renewal.
    pub(super) runtime: Handle,
    _stop: Arc<oneshot::Sender<()>>,
}

impl Etcd {
    pub fn new(config: Config) -> Result<Self, EtcdError> {
        let members =
            config.urls.iter().map(|url| Member::new(url, &config)).collect::<Result<_, _>>();
        let members = members.map_err(EtcdError::Refused)?;
        let (stop, stopped) = oneshot::channel();
        let runtime =
            spawn_runtime(stopped).map_err(|error| EtcdError::Refused(error.to_string()))?;
        Ok(Self {
            members,
            config,
            current: Arc::default(),
            has_answered: Arc::default(),
            lease: Arc::default(),
            runtime,
            _stop: stop.into(),
        })
    }

    /// The timeout of one call to one member. It is short enough to try a second member before a
    /// lease runs out.
    pub fn call_timeout(&self) -> Duration {
        (self.config.lease / 4).max(Duration::from_secs(1))
    }

    /// Sends a request to one member after another until one answers, and to each at most once.
    /// A member that timed out may still have applied it, so it must be safe to repeat.
    pub(super) async fn call<T, F>(&self, send: impl Fn(Channel) -> F) -> Result<T, EtcdError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let current = || self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let mut outage = Outage::from(String::new());
        for _ in &self.members {
            let CurrentMember { failovers, channel } = current().clone();
            let member = &self.members[failovers % self.members.len()];
            let call = async {
                let channel = match channel {
                    Some(channel) => channel,
                    None => self.connect(member).await?,
                };
                send(channel.clone()).await.map(|response| (response, channel))
            };
            let timed_out = |_| Status::unavailable("it is silent");
            match tokio::time::timeout(self.call_timeout(), call).await.map_err(timed_out).flatten()
            {
                Ok((response, channel)) => {
                    *current() = CurrentMember { failovers, channel: Some(channel) };
                    self.has_answered.store(true, Relaxed);
                    return Ok(response.into_inner());
                }
                Err(status) if status.code() == Code::OutOfRange => {
                    return Err(EtcdError::NoSuchRevision);
                }
                // Every member has the same access rules, so no other is tried.
                Err(status) if status.source().is_none() && is_denial(status.message()) => {
                    self.has_answered.store(true, Relaxed);
                    return Err(self.denied(status.message()));
                }
                Err(status) if is_no_space(status.message()) => {
                    let message = format!("{}: it is full\n  {FULL_HELP}", member.url);
                    outage = Outage { kind: OutageKind::Full, message };
                }
                Err(status) => {
                    outage = format!("{}: {}", member.url, transport::describe(&status)).into();
                }
            }
            *current() = CurrentMember { failovers: failovers + 1, channel: None };
        }
        if !self.has_answered.load(Relaxed) {
            let message = format!("{outage}\n  {NEVER_REACHED_HELP}");
            outage = Outage { kind: OutageKind::NeverReached, message };
        }
        Err(EtcdError::Unavailable(outage))
    }

    /// Connects on the client's own runtime, which then drives the connection.
    async fn connect(&self, member: &Member) -> Result<Channel, Status> {
        let connecting = self.runtime.spawn(member.clone().connect(self.call_timeout() * 2));
        let connected = connecting.await.map_err(io::Error::from).flatten();
        connected.map_err(|error| Status::unavailable(error.to_string()))
    }

    pub(super) fn denied(&self, reason: &str) -> EtcdError {
        let prefix = &self.config.prefix;
        EtcdError::Denied(format!(
            "etcd's access control refuses this master: {reason}\n  help: give --etcd-cert a \
             certificate whose common name is an etcd user, and run `etcdctl role \
             grant-permission ROLE --prefix readwrite {prefix}` for a role of that user"
        ))
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.config.prefix)
    }

    /// The range of all keys under `folder`, which is empty or ends with `/`.
    pub fn all_in(&self, folder: &str) -> (String, String) {
        let first = self.key(folder);
        let end = format!("{}0", first.strip_suffix('/').unwrap_or(&first));
        (first, end)
    }

    pub fn put(&self, name: &str, value: String) -> pb::Operation {
        pb::Operation { kind: Some(Kind::Put(pb::Put { key: self.key(name), value, lease: 0 })) }
    }

    /// Deletes a key or, if `name` ends with `/`, all keys under it.
    pub fn delete(&self, name: &str) -> pb::Operation {
        let (key, range_end) =
            if name.ends_with('/') { self.all_in(name) } else { (self.key(name), String::new()) };
        pb::Operation { kind: Some(Kind::Delete(pb::Delete { key, range_end })) }
    }

    pub async fn range(&self, request: pb::RangeRequest) -> Result<pb::RangeResponse, EtcdError> {
        let request = &request;
        self.call(|channel| async move {
            KvClient::new(channel)
                .max_decoding_message_size(usize::MAX)
                .range(request.clone())
                .await
        })
        .await
    }

    /// Reads a key as it was at `revision`, or its latest value if that is 0.
    pub async fn get(&self, name: &str, revision: i64) -> Result<Option<String>, EtcdError> {
        let request = pb::RangeRequest { key: self.key(name), revision, ..Default::default() };
        Ok(self.range(request).await?.kvs.pop().map(|found| found.value))
    }

    pub async fn transact(&self, request: &pb::TxnRequest) -> Result<pb::TxnResponse, EtcdError> {
        self.call(|channel| async move { KvClient::new(channel).txn(request.clone()).await }).await
    }

    pub async fn watch_after(
        &self,
        revision: i64,
    ) -> Result<Streaming<pb::WatchResponse>, EtcdError> {
        self.call(|channel| async move {
            let (key, range_end) = self.all_in("");
            let create = Some(pb::WatchRange { key, range_end, start_revision: revision + 1 });
            let mut request = Request::new(
                tokio_stream::once(pb::WatchRequest { create }).chain(tokio_stream::pending()),
            );
            // With this, a member that is cut off from the others ends the watch. It would
            // otherwise just go quiet.
            request
                .metadata_mut()
                .insert("hasleader", tonic::metadata::MetadataValue::from_static("true"));
            WatchClient::new(channel).max_decoding_message_size(usize::MAX).watch(request).await
        })
        .await
    }

    /// We choose the id, so that the lease can be revoked even if etcd's answer is lost.
    pub async fn grant_lease(&self) -> Result<pb::LeaseAnswer, EtcdError> {
        let id = fastrand::i64(1..);
        self.lease.store(id, Relaxed);
        let request = pb::LeaseGrantRequest { seconds: self.config.lease.as_secs() as i64, id };
        self.call(|channel| async move { LeaseClient::new(channel).lease_grant(request).await })
            .await
    }

    pub async fn renew_lease(&self, id: i64) -> Result<pb::LeaseAnswer, EtcdError> {
        self.call(|channel| async move {
            let request = tokio_stream::once(pb::LeaseId { id }).chain(tokio_stream::pending());
            let answer = LeaseClient::new(channel)
                .lease_keep_alive(request)
                .await?
                .into_inner()
                .message()
                .await?;
            answer.map(Response::new).ok_or_else(|| Status::unavailable("it has hung up"))
        })
        .await
    }

    /// Revokes the lease that was last asked for, if any. If that fails, the lease runs out.
    pub async fn revoke_lease(&self) {
        let id = self.lease.load(Relaxed);
        if id == 0 {
            return;
        }
        let revoke = |channel| async move {
            LeaseClient::new(channel).lease_revoke(pb::LeaseId { id }).await
        };
        tokio::time::timeout(self.call_timeout(), self.call(revoke)).await.ok();
        self.lease.store(0, Relaxed);
    }
}

/// Starts a runtime on a new thread, which runs until the sender of `stopped` is dropped.
fn spawn_runtime(stopped: oneshot::Receiver<()>) -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().spawn(move || runtime.block_on(stopped))?;
    Ok(handle)
}

impl Member {
    fn new(url: &str, config: &Config) -> Result<Self, String> {
        let invalid = || format!("`{url}` is not http://HOST:PORT or https://HOST:PORT");
        let (scheme, address) =
            url.trim().trim_end_matches('/').split_once("://").ok_or_else(invalid)?;
        let (host, _) = split_host_port(address).map_err(|_| invalid())?;
        let tls = match (scheme, &config.authority) {
            ("http", None) => None,
            ("http", Some(_)) => return Err(format!("{url} is not https, and --etcd-ca is given")),
            ("https", None) => return Err(format!("{url} needs --etcd-ca")),
            ("https", Some(authority)) => Some((
                host.to_owned().try_into().map_err(|_| invalid())?,
                tls_config(authority, config)?,
            )),
            _ => return Err(invalid()),
        };
        Ok(Self { url: url.to_owned(), address: address.to_owned(), tls })
    }

    async fn connect(self, timeout: Duration) -> io::Result<Channel> {
        let connect = transport::connect(transport::endpoint(), move || self.clone().open());
        tokio::time::timeout(timeout, connect).await?
    }

    async fn open(self) -> io::Result<Io> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        Ok(match self.tls {
            Some((name, config)) => {
                Box::new(TlsStream(TlsConnector::from(config).connect(name, stream).await?))
            }
            None => Box::new(stream),
        })
    }
}

fn tls_config(authority: &Path, config: &Config) -> Result<Arc<ClientConfig>, String> {
    let unusable = |path: &Path, cause: &dyn std::fmt::Display| {
        format!("cannot use {}: {cause}", path.display())
    };
    let certificates = |path: &Path| {
        let found: Vec<_> = CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| unusable(path, &error))?;
        if found.is_empty() { Err(unusable(path, &"it has no PEM certificate")) } else { Ok(found) }
    };
    let mut roots = RootCertStore::empty();
    for certificate in certificates(authority)? {
        roots.add(certificate).map_err(|error| unusable(authority, &error))?;
    }
    let builder =
        ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?.with_root_certificates(roots);
    let mut tls = match &config.certificate {
        Some((certificate, path)) => {
            let key = PrivateKeyDer::from_pem_file(path).map_err(|error| unusable(path, &error))?;
            let help = "help: it must be an X.509 version 3 certificate, and --etcd-key its key";
            builder
                .with_client_auth_cert(certificates(certificate)?, key)
                .map_err(|e| format!("{}\n  {help}", unusable(certificate, &e)))?
        }
        None => builder.with_no_client_auth(),
    };
    tls.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(tls))
}
