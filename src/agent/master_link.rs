//! Keeps a session with the master, dialling again whenever it breaks or falls silent.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;

use super::{Event, relay, storage::Storage};
use crate::{
    model::{AgentMessage, MasterMessage, printable},
    rpc::{
        Backoff,
        pb::{self, agent_service_client::AgentServiceClient},
        transport,
    },
};

/// How long the master has to answer a registration.
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(30);
/// After a session that lasted this long, the next try comes at once.
const STEADY: Duration = Duration::from_secs(1);

pub struct MasterLink {
    pub socket: PathBuf,
    pub master_uid: u32,
    pub storage: Arc<Storage>,
    pub events: UnboundedSender<Event>,
}

impl MasterLink {
    pub async fn run(self) {
        let mut backoff = Backoff::default();
        let mut last_problem = String::new();
        loop {
            let began = Instant::now();
            let Err(problem) = self.session().await;
            self.events.send(Event::Disconnected).ok();
            if began.elapsed() >= STEADY {
                (backoff, last_problem) = Default::default();
            }
            if problem != last_problem {
                let socket = self.socket.display();
                tracing::warn!("no session with the master at {socket}; trying again: {problem}");
                last_problem = problem;
            }
            backoff.pause().await;
        }
    }

    async fn dial(&self) -> Result<AgentServiceClient<Channel>, String> {
        let channel = transport::dial(self.socket.clone(), Some(self.master_uid)).await;
        channel.map(AgentServiceClient::new).map_err(|error| error.to_string())
    }

    /// Ends only with the reason why.
    async fn session(&self) -> Result<std::convert::Infallible, String> {
        let (mut control, bulk) = (self.dial().await?, self.dial().await?);
        let (outbox, stream) = unbounded_channel::<pb::AgentMessage>();
        self.events.send(Event::Connected(outbox.clone())).ok();
        let opened =
            timeout(REGISTRATION_PATIENCE, control.session(UnboundedReceiverStream::new(stream)));
        let opened = opened.await.map_err(|_| "it does not answer")?;
        let mut inbox = opened.map_err(|status| transport::describe(&status))?.into_inner();

        // Dropped with the session, so that a master that is gone holds no task back.
        let mut relays = JoinSet::new();
        let mut pulse = Pulse::default();
        loop {
            let message = tokio::select! {
                biased;
                message = inbox.message() => message.map_err(|status| transport::describe(&status))?,
                Some(_) = relays.join_next() => continue,
                () = sleep_until(pulse.next_beat), if pulse.period.is_some() => {
                    pulse.beat()?;
                    outbox.send(AgentMessage::Heartbeat.into()).ok();
                    continue;
                }
            };
            pulse.unanswered = 0;
            match MasterMessage::try_from(message.ok_or("it ended the session")?) {
                Err(error) => tracing::warn!("ignoring a message from the master: {error}"),
                Ok(MasterMessage::Relay(request)) => {
                    relays.spawn(relay::serve(request, bulk.clone(), self.storage.clone()));
                }
                Ok(MasterMessage::Refused { message, removed: false }) => {
                    return Err(format!("it refused this agent: {}", printable(&message)));
                }
                Ok(message) => {
                    if let MasterMessage::Registered { timeout, .. } = message {
                        pulse.period = timeout.map(|timeout| timeout / BEATS_IN_TIMEOUT);
                        pulse.next_beat = Instant::now() + pulse.period.unwrap_or_default();
                    }
                    self.events.send(Event::Master(message)).ok();
                }
            }
        }
    }
}

const BEATS_IN_TIMEOUT: u32 = 4;

/// Counts beats and not time, so that our own pause is not taken for the master's silence.
struct Pulse {
    period: Option<Duration>,
    next_beat: Instant,
    unanswered: u32,
}

impl Default for Pulse {
    fn default() -> Self {
        Self {
            period: Some(REGISTRATION_PATIENCE / BEATS_IN_TIMEOUT),
            next_beat: Instant::now() + REGISTRATION_PATIENCE / BEATS_IN_TIMEOUT,
            unanswered: 0,
        }
    }
}

impl Pulse {
    fn beat(&mut self) -> Result<(), &'static str> {
        self.unanswered += 1;
        self.next_beat = Instant::now() + self.period.unwrap_or_default();
        if self.unanswered > BEATS_IN_TIMEOUT { Err("it has fallen silent") } else { Ok(()) }
    }
}
