//! Calls to whichever member of an etcd cluster answers.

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
    EtcdError,
    pb::{
        self, kv_client::KvClient, lease_client::LeaseClient, operation::Kind,
        watch_client::WatchClient,
    },
};
use crate::rpc::{
    split_host_port, tls,
    transport::{self, Io},
};

const FREE_SPACE: &str = "run `etcdctl compact`, `etcdctl defrag` and `etcdctl alarm disarm`";
/// How etcd's access control words a refusal. Its status codes vary by call and by version.
const DENIALS: [&str; 4] =
    ["permission denied", "user name is empty", "user name not found", "authentication failed"];

#[derive(Clone)]
pub struct Config {
    pub urls: Vec<String>,
    /// It ends with `/`.
    pub prefix: String,
    pub authority: Option<PathBuf>,
    /// Ours, with its key.
    pub certificate: Option<(PathBuf, PathBuf)>,
    pub lease: Duration,
    /// In bytes. etcd does not tell its own before version 3.6.
    pub quota: u64,
}

#[derive(Clone)]
struct Member {
    url: String,
    address: String,
    tls: Option<(ServerName<'static>, Arc<ClientConfig>)>,
}

#[derive(Clone)]
pub struct Etcd {
    pub config: Config,
    members: Vec<Member>,
    /// How many have been tried, and the channel to the last if it has not failed since.
    current: Arc<Mutex<(usize, Option<Channel>)>>,
    has_answered: Arc<AtomicBool>,
    /// The lease that etcd may hold for us, or 0.
    lease: Arc<AtomicI64>,
    /// It has a thread to itself, so that a crowd at the master's port cannot cost it the lease.
    pub(super) runtime: Handle,
    _stop: Arc<oneshot::Sender<()>>,
}

impl Etcd {
    pub fn new(config: Config) -> Result<Self, EtcdError> {
        let members =
            config.urls.iter().map(|url| Member::new(url, &config)).collect::<Result<_, _>>();
        let members = members.map_err(EtcdError::Refused)?;
        let (stop, stopped) = oneshot::channel();
        let started = Builder::new_current_thread().enable_all().build().and_then(|runtime| {
            let handle = runtime.handle().clone();
            std::thread::Builder::new().spawn(move || runtime.block_on(stopped)).map(|_| handle)
        });
        let runtime = started.map_err(|error| EtcdError::Refused(error.to_string()))?;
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

    /// Short enough to try a second member before a lease runs out.
    pub fn patience(&self) -> Duration {
        (self.config.lease / 4).max(Duration::from_secs(1))
    }

    /// Tries each member once at most, so a request may arrive more than once.
    pub(super) async fn call<T, F>(&self, make: impl Fn(Channel) -> F) -> Result<T, EtcdError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let current = || self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let mut problem = String::new();
        for _ in &self.members {
            let (turn, channel) = current().clone();
            let member = &self.members[turn % self.members.len()];
            let call = async {
                let channel = match channel {
                    Some(channel) => channel,
                    None => {
                        let dialled =
                            self.runtime.spawn(member.clone().dial(self.patience())).await;
                        dialled
                            .map_err(io::Error::from)
                            .flatten()
                            .map_err(|e| Status::unavailable(e.to_string()))?
                    }
                };
                make(channel.clone()).await.map(|response| (response, channel))
            };
            let silence = |_| Status::unavailable("it is silent");
            match tokio::time::timeout(self.patience(), call).await.map_err(silence).flatten() {
                Ok((response, channel)) => {
                    *current() = (turn, Some(channel));
                    self.has_answered.store(true, Relaxed);
                    return Ok(response.into_inner());
                }
                Err(status) if status.code() == Code::OutOfRange => {
                    return Err(EtcdError::NoSuchRevision);
                }
                // Every member would say the same.
                Err(status) if status.source().is_none() && is_denial(status.message()) => {
                    self.has_answered.store(true, Relaxed);
                    return Err(self.denied(status.message()));
                }
                Err(status) if status.message().ends_with("database space exceeded") => {
                    problem = format!("{}: it is full\n  help: {FREE_SPACE}", member.url)
                }
                Err(status) => {
                    problem = format!("{}: {}", member.url, transport::describe(&status))
                }
            }
            *current() = (turn + 1, None);
        }
        if !self.has_answered.load(Relaxed) {
            problem +=
                "\n  help: check that etcd runs there, the URL's scheme, --etcd-ca and --etcd-cert";
        }
        Err(EtcdError::Unavailable(problem))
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

    /// A folder goes with all that is in it.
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

    /// `revision` is 0 for now.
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
            // A member that is cut off from the others then ends the watch, and does not just go quiet.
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
        tokio::time::timeout(self.patience(), self.call(revoke)).await.ok();
        self.lease.store(0, Relaxed);
    }
}

pub(super) fn is_denial(message: &str) -> bool {
    DENIALS.iter().any(|words| message.contains(words))
}

impl Member {
    fn new(url: &str, config: &Config) -> Result<Self, String> {
        let wrong = || format!("`{url}` is not http://HOST:PORT or https://HOST:PORT");
        let (scheme, address) =
            url.trim().trim_end_matches('/').split_once("://").ok_or_else(wrong)?;
        let (host, _) = split_host_port(address).map_err(|_| wrong())?;
        let tls = match (scheme, &config.authority) {
            ("http", None) => None,
            ("http", Some(_)) => return Err(format!("{url} is not https, and --etcd-ca is given")),
            ("https", None) => return Err(format!("{url} needs --etcd-ca")),
            ("https", Some(authority)) => Some((
                host.to_owned().try_into().map_err(|_| wrong())?,
                tls_config(authority, config)?,
            )),
            _ => return Err(wrong()),
        };
        Ok(Self { url: url.to_owned(), address: address.to_owned(), tls })
    }

    async fn dial(self, patience: Duration) -> io::Result<Channel> {
        let connect = transport::connect(transport::endpoint(), move || self.clone().open());
        tokio::time::timeout(patience * 2, connect).await?
    }

    async fn open(self) -> io::Result<Io> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        Ok(match self.tls {
            Some((name, config)) => {
                Box::new(TlsConnector::from(config).connect(name, stream).await?)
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
        let all =
            CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let all = all.map_err(|error| unusable(path, &error))?;
        Some(all)
            .filter(|all| !all.is_empty())
            .ok_or_else(|| unusable(path, &"it has no PEM certificate"))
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
