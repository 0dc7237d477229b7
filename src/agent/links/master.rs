//! Keeps a session with the master, dialling again whenever it breaks or falls silent.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    sync::{
        Notify,
        mpsc::{UnboundedSender, unbounded_channel},
    },
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until, timeout},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;

use super::{membership, tunnel, user_socket};
use crate::{
    agent::{event::Event, image_cache::ImageCache, storage::Storage},
    model::{AgentInfo, AgentMessage, MasterMessage, Term, printable},
    rpc::{
        Backoff, CodedError, ErrorCode, Route, Token,
        pb::{self, agent_service_client::AgentServiceClient},
        transport,
    },
};

/// How long the master has to answer a registration.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(30);
/// After a session that lasted this long, the next try comes at once.
const STEADY: Duration = Duration::from_secs(1);

pub struct MasterLink {
    pub route: Route,
    /// The socket on which this agent serves its host's users, if it does.
    pub user_socket: Option<PathBuf>,
    pub storage: Arc<Storage>,
    pub cache: ImageCache,
    pub events: UnboundedSender<Event>,
    pub register_anew: Arc<Notify>,
}

impl MasterLink {
    pub async fn run(self, token: Option<Token>, info: AgentInfo) {
        if !self.route.is_remote() {
            self.keep_session(None, &info).await;
        } else if let Err(why) =
            membership::join_if_needed(&self.route, token.as_ref(), &info).await
        {
            self.events.send(Event::CannotJoin(why)).ok();
        } else {
            tokio::join!(self.keep_session(token, &info), membership::keep_renewing(&self.route));
        }
    }

    async fn keep_session(&self, mut token: Option<Token>, info: &AgentInfo) {
        let mut newest = None;
        let mut backoff = Backoff::default();
        let mut last_problem = String::new();
        loop {
            let mut registered = None;
            let Err(SessionError { problem, code }) =
                self.session(&mut newest, &mut registered).await;
            self.events.send(Event::Disconnected).ok();
            if registered.is_some_and(|since| since.elapsed() >= STEADY) {
                (backoff, last_problem) = Default::default();
            }
            if let Some(token) = token.take_if(|_| code == Some(ErrorCode::UnknownCertificate)) {
                match membership::join(&self.route, &token, info).await {
                    Ok(()) => continue,
                    Err(why) => tracing::warn!("cannot join again: {why}"),
                }
            }
            if problem != last_problem {
                let address = &self.route.address;
                tracing::warn!("no session with the master at {address}; trying again: {problem}");
                last_problem = problem;
            }
            backoff.pause().await;
        }
    }

    async fn dial(&self) -> Result<AgentServiceClient<Channel>, String> {
        self.route.dial().await.map(AgentServiceClient::new).map_err(|error| error.to_string())
    }

    /// Ends only with the reason why. `newest` is the latest term that this agent has served.
    async fn session(
        &self,
        newest: &mut Option<Term>,
        registered: &mut Option<Instant>,
    ) -> Result<std::convert::Infallible, SessionError> {
        let mut control = self.dial().await?;
        let bulk = self.dial().await?;
        let (outbox, stream) = unbounded_channel::<pb::AgentMessage>();
        self.events.send(Event::Connected(outbox.clone())).ok();
        let opened =
            timeout(REGISTRATION_TIMEOUT, control.session(UnboundedReceiverStream::new(stream)));
        let opened = opened.await.map_err(|_| "it does not answer")?;
        let mut inbox = opened?.into_inner();

        // Dropped with the session, so that a master that is gone holds no task back.
        let mut tunnels = JoinSet::new();
        let mut tunnels_by_id: HashMap<String, AbortHandle> = HashMap::new();
        let services =
            tunnel::Services { storage: self.storage.clone(), cache: self.cache.clone() };
        let mut heartbeats = Heartbeats::default();
        loop {
            let message = tokio::select! {
                biased;
                message = inbox.message() => message?,
                () = self.register_anew.notified() => return Err("its GPUs have changed".into()),
                Some(_) = tunnels.join_next() => {
                    tunnels_by_id.retain(|_, tunnel| !tunnel.is_finished());
                    continue;
                }
                () = sleep_until(heartbeats.next_beat), if heartbeats.period.is_some() => {
                    heartbeats.beat()?;
                    outbox.send(AgentMessage::Heartbeat.into()).ok();
                    continue;
                }
            };
            heartbeats.unanswered = 0;
            let message = message.ok_or("it ended the session")?;
            if let Some(relay) = tunnel::Relay::requested_by(&message) {
                tunnels.spawn(relay.serve(bulk.clone(), services.clone()));
                continue;
            }
            match MasterMessage::try_from(message) {
                Err(error) => tracing::warn!("ignoring a message from the master: {error}"),
                Ok(MasterMessage::OpenTunnel(open)) => {
                    let id = open.only_request.is_none().then(|| open.id.clone());
                    let tunnel =
                        tunnels.spawn(tunnel::accept(open, bulk.clone(), services.clone()));
                    tunnels_by_id.extend(id.map(|id| (id, tunnel)));
                }
                Ok(MasterMessage::CloseTunnel(id)) => {
                    if let Some(tunnel) = tunnels_by_id.remove(&id) {
                        tunnel.abort();
                    }
                }
                Ok(MasterMessage::Refused { message, removed: false }) => {
                    return Err(format!("it refused this agent: {}", printable(&message)).into());
                }
                Ok(MasterMessage::Registered { term, .. })
                    if newest.as_ref().is_some_and(|newest| term.is_before(newest)) =>
                {
                    return Err("it has been deposed: this agent has served a later leader".into());
                }
                Ok(mut message) => {
                    if let MasterMessage::Launch(launch) = &mut message {
                        launch.checks_user |= self.route.is_remote();
                        if let Some(path) = &self.user_socket {
                            user_socket::announce(path, launch);
                        }
                    } else if let MasterMessage::FetchImage(fetch) = &mut message {
                        fetch.checks_user |= self.route.is_remote();
                    } else if let MasterMessage::Registered { term, timeout, .. } = &message {
                        (*newest, *registered) = (Some(term.clone()), Some(Instant::now()));
                        heartbeats.period = timeout.map(|timeout| timeout / BEATS_IN_TIMEOUT);
                        heartbeats.next_beat =
                            Instant::now() + heartbeats.period.unwrap_or_default();
                    }
                    self.events.send(Event::Master(message)).ok();
                }
            }
        }
    }
}

/// Why a session has ended, with the master's error code if it sent one.
struct SessionError {
    problem: String,
    code: Option<ErrorCode>,
}

impl From<tonic::Status> for SessionError {
    fn from(status: tonic::Status) -> Self {
        let code = CodedError::in_status(&status).map(|error| error.code);
        Self { problem: transport::describe(&status), code }
    }
}

impl From<String> for SessionError {
    fn from(problem: String) -> Self {
        Self { problem, code: None }
    }
}

impl From<&str> for SessionError {
    fn from(problem: &str) -> Self {
        problem.to_owned().into()
    }
}

const BEATS_IN_TIMEOUT: u32 = 4;

/// Counts beats and not time, so that our own pause is not taken for the master's silence.
struct Heartbeats {
    period: Option<Duration>,
    next_beat: Instant,
    unanswered: u32,
}

impl Default for Heartbeats {
    fn default() -> Self {
        Self {
            period: Some(REGISTRATION_TIMEOUT / BEATS_IN_TIMEOUT),
            next_beat: Instant::now() + REGISTRATION_TIMEOUT / BEATS_IN_TIMEOUT,
            unanswered: 0,
        }
    }
}

impl Heartbeats {
    fn beat(&mut self) -> Result<(), &'static str> {
        self.unanswered += 1;
        self.next_beat = Instant::now() + self.period.unwrap_or_default();
        if self.unanswered > BEATS_IN_TIMEOUT { Err("it has fallen silent") } else { Ok(()) }
    }
}
