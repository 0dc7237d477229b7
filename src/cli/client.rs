//! A client's connection to the master, with retries that carry it through restarts and elections.

use std::{
    env, io,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use tonic::{Response, Status, Streaming, transport::Channel};

use super::{output::print::say, saved_login};
use crate::{
    model::JobId,
    rpc::{
        Address, Backoff, CodedError, Credentials, Route,
        pb::{self, client_service_client::ClientServiceClient},
        socket_file::{self, AGENT_SOCKET_VARIABLE},
        transport,
    },
};

pub const DEFAULT_SOCKET: &str = "/run/berth/master.sock";

/// How long a command waits for a leader to be elected. It is twice the default `--lease`.
pub const ELECTION_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a command waits for its host's agent. systemd restarts one after 5 seconds.
const AGENT_RESTART_TIMEOUT: Duration = Duration::from_secs(20);
/// Retries that succeed within this time are not reported to the user.
pub const RETRY_NOTICE_DELAY: Duration = Duration::from_secs(1);

pub type Client = ClientServiceClient<Channel>;

#[derive(clap::Args)]
pub struct MasterFlag {
    /// The master's socket, or HOST:PORT[,HOST:PORT...] [default: that of `berth login`, or
    /// /run/berth/master.sock]
    #[arg(long, value_name = "ADDR", env = "BERTH_MASTER", global = true)]
    pub master: Option<Address>,
}

impl MasterFlag {
    /// For a command that has no such flag.
    pub fn from_environment() -> Result<Self> {
        let master = env::var("BERTH_MASTER").ok().map(|text| text.parse()).transpose();
        Ok(Self { master: master.context("BERTH_MASTER is wrong")? })
    }

    pub fn address(&self) -> Result<Address> {
        let agents_socket = env::var_os(AGENT_SOCKET_VARIABLE).filter(|path| !path.is_empty());
        if let Some(given) = &self.master
            && !(agents_socket.is_some() && is_inherited_and_unusable(given))
        {
            return Ok(given.clone());
        }
        let socket = agents_socket.unwrap_or(DEFAULT_SOCKET.into());
        Ok(saved_login::address()?.unwrap_or(Address::Socket(socket.into())))
    }

    pub async fn connect(&self) -> Result<Client> {
        // A job with 10,000 tasks can exceed gRPC's default limit on a message's size.
        Ok(Client::new(self.channel().await?).max_decoding_message_size(usize::MAX))
    }

    pub async fn channel(&self) -> Result<Channel> {
        let route = saved_login::route_to(self.address()?);
        let address = &route.address;
        if route.is_remote() && !route.credentials.exists() {
            bail!(
                "you are not logged in\n  help: run `berth login {address} --token TOKEN`, with a token from `berth token create --user`"
            );
        }
        let mut waiting = Waiting::new();
        let channel = loop {
            match route.dial().await {
                Ok(channel) => break channel,
                Err(error)
                    if CodedError::in_sources(&error)
                        .is_some_and(|coded| coded.code.expects_leader())
                        && waiting.since.elapsed() < ELECTION_TIMEOUT =>
                {
                    waiting.pause(Status::unavailable(error.to_string())).await
                }
                Err(error) if route.is_remote() => bail!("no master serves at {address}: {error}"),
                Err(error) if is_agent_down(address, &error) => {
                    if waiting.since.elapsed() >= AGENT_RESTART_TIMEOUT {
                        bail!(
                            "this host's agent does not answer at {address}: {error}\n  help: as root, start it with \
                             `systemctl start berth-agent`, or reach the master without it with `berth login`"
                        );
                    }
                    waiting.pause(Status::unavailable("this host's agent is not running")).await
                }
                Err(error) => bail!(
                    "no master answers at {address}: {error}\n  help: as root, start one with `systemctl start berth` or \
                     `berth up`, or run one job without a daemon with `berth run --local`; if the cluster's \
                     master is on another host, use `berth login` instead"
                ),
            }
        };
        renew_if_due(&route, &channel).await;
        Ok(channel)
    }
}

/// A task inherits `BERTH_MASTER` from its submitter, whose socket or login may not be on this host.
fn is_inherited_and_unusable(address: &Address) -> bool {
    let inherited = env::var("BERTH_MASTER").ok().and_then(|text| text.parse().ok());
    inherited.as_ref() == Some(address)
        && match address {
            Address::Socket(path) => !path.exists(),
            Address::Hosts(_) => !saved_login::route_to(address.clone()).credentials.exists(),
        }
}

fn is_agent_down(address: &Address, error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound)
        && matches!(address, Address::Socket(path) if socket_file::leads_to_agent(path))
}

/// Renews the user's certificate. A failure is only a warning, since the next command tries again.
async fn renew_if_due(route: &Route, channel: &Channel) {
    if route.is_remote()
        && let Ok(credentials) = Credentials::load(&route.credentials)
        && credentials.until_renewal().is_zero()
        && let Err(status) = route.renew(channel.clone(), &credentials.key).await
    {
        say(format_args!(
            "warning: cannot renew your certificate: {}",
            transport::describe(&status)
        ));
    }
}

/// The error that a failed call is reported with. It is a [`CodedError`] if the master's answer has
/// a code.
pub fn failure(status: Status) -> anyhow::Error {
    if std::error::Error::source(&status).is_some() {
        anyhow!("the master does not answer: {}", transport::describe(&status))
    } else if let Some(coded) = CodedError::in_status(&status) {
        coded.into()
    } else {
        anyhow!("{}", status.message())
    }
}

/// Unwraps the response to a call.
pub fn answer<T>(response: Result<Response<T>, Status>) -> Result<T> {
    response.map(Response::into_inner).map_err(failure)
}

/// Reads all responses of a streaming call.
pub async fn collect<T>(response: Result<Response<Streaming<T>>, Status>) -> Result<Vec<T>> {
    let mut stream = answer(response)?;
    let mut items = Vec::new();
    while let Some(item) = stream.message().await.map_err(failure)? {
        items.push(item);
    }
    Ok(items)
}

/// Backoff between retries, which tells the user the cause once if they go on for long.
pub struct Waiting {
    backoff: Backoff,
    /// When the first try began.
    pub since: Instant,
    is_quiet: bool,
}

impl Waiting {
    pub fn new() -> Self {
        Self { backoff: Backoff::default(), since: Instant::now(), is_quiet: false }
    }

    pub fn quietly(self, is_quiet: bool) -> Self {
        Self { is_quiet, ..self }
    }

    pub async fn pause(&mut self, cause: Status) {
        if !self.is_quiet && self.since.elapsed() >= RETRY_NOTICE_DELAY {
            self.is_quiet = true;
            say(format_args!("berth: trying again: {}", failure(cause)));
        }
        self.backoff.pause().await;
    }
}

/// Retries a call, with no time limit, until it succeeds or fails for good.
pub async fn persist<T, F>(client: &Client, call: impl Fn(Client) -> F) -> Result<T>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    let mut waiting = Waiting::new();
    loop {
        match call(client.clone()).await {
            Err(status) if transport::is_transient(&status) => waiting.pause(status).await,
            response => return answer(response),
        }
    }
}

/// A stream of events that resumes after a broken connection, with no gap and no repeat.
pub struct EventFeed {
    client: Client,
    request: pb::WatchEventsRequest,
    stream: Option<Streaming<pb::Event>>,
    pub is_quiet: bool,
}

impl EventFeed {
    pub fn new(client: Client, request: pb::WatchEventsRequest) -> Self {
        Self { client, request, stream: None, is_quiet: false }
    }

    /// All of a job's events, past and to come.
    pub fn of_job(client: Client, job: JobId) -> Self {
        Self::new(client, pb::WatchEventsRequest { job: Some(job), after: None, follow: true })
    }

    /// The next event of a job that has not ended, so that the end of the stream is an error.
    pub async fn next_of_job(&mut self) -> Result<pb::Event> {
        self.next().await?.ok_or_else(|| anyhow!("the job's history ends early"))
    }

    /// This is cancel safe: dropping the future loses no event.
    pub async fn next(&mut self) -> Result<Option<pb::Event>> {
        let mut waiting = None;
        loop {
            let status = match &mut self.stream {
                Some(stream) => match stream.message().await {
                    Ok(event) => {
                        self.request.after = event.as_ref().map(|e| e.seq).or(self.request.after);
                        return Ok(event);
                    }
                    Err(status) => status,
                },
                None => match self.client.watch_events(self.request).await {
                    Ok(response) => {
                        tracing::debug!("following events after {:?}", self.request.after);
                        self.stream = Some(response.into_inner());
                        continue;
                    }
                    Err(status) => status,
                },
            };
            if !self.request.follow || !transport::is_transient(&status) {
                return Err(failure(status));
            }
            self.stream = None;
            let waiting = waiting.get_or_insert_with(|| Waiting::new().quietly(self.is_quiet));
            waiting.pause(status).await;
        }
    }
}
