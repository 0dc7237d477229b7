//! A client's connection to the master, which it keeps through the master's restarts.

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use tonic::{Response, Status, Streaming, transport::Channel};

use super::{home, output::print::say};
use crate::{
    model::JobId,
    rpc::{
        Address, Backoff, Credentials, Route,
        pb::{self, client_service_client::ClientServiceClient},
        transport,
    },
};

pub const DEFAULT_SOCKET: &str = "/run/berth/master.sock";

/// Longer than a lease usually is.
pub const ELECTION_PATIENCE: Duration = Duration::from_secs(20);
const NOTICEABLE: Duration = Duration::from_secs(1);

pub type Client = ClientServiceClient<Channel>;

#[derive(clap::Args)]
pub struct MasterFlag {
    /// The master's socket, or HOST:PORT[,HOST:PORT...] [default: that of `berth login`, or
    /// /run/berth/master.sock]
    #[arg(long, value_name = "ADDR", env = "BERTH_MASTER", global = true)]
    pub master: Option<Address>,
}

impl MasterFlag {
    pub fn address(&self) -> Result<Address> {
        let chosen = self.master.clone().map_or_else(home::masters, |given| Ok(Some(given)))?;
        Ok(chosen.unwrap_or_else(|| Address::Socket(DEFAULT_SOCKET.into())))
    }

    pub async fn connect(&self) -> Result<Client> {
        // The 10,000 tasks of a job can pass gRPC's usual limit.
        Ok(Client::new(self.channel().await?).max_decoding_message_size(usize::MAX))
    }

    pub async fn channel(&self) -> Result<Channel> {
        let route = home::route_to(self.address()?);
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
                    if error.kind() == io::ErrorKind::ResourceBusy
                        && waiting.since.elapsed() < ELECTION_PATIENCE =>
                {
                    waiting.pause(Status::unavailable(error.to_string())).await
                }
                Err(error) if route.is_remote() => bail!("no master serves at {address}: {error}"),
                Err(error) => bail!(
                    "no master answers at {address}: {error}\n  help: as root, start one with `systemctl start berth` or \
                     `berth up`, or run one job without a daemon with `berth run --local`"
                ),
            }
        };
        renew_if_due(&route, &channel).await;
        Ok(channel)
    }
}

/// A command does not fail for want of it: the next one tries again.
async fn renew_if_due(route: &Route, channel: &Channel) {
    let own = route.is_remote().then(|| Credentials::load(&route.credentials).ok()).flatten();
    if let Some(own) = own.filter(|own| own.until_renewal().is_zero())
        && let Err(status) = route.renew(channel.clone(), &own.key).await
    {
        say(format_args!(
            "warning: cannot renew your certificate: {}",
            transport::describe(&status)
        ));
    }
}

pub fn failure(status: Status) -> anyhow::Error {
    match std::error::Error::source(&status) {
        Some(_) => anyhow!("the master does not answer: {}", transport::describe(&status)),
        None => anyhow!("{}", status.message()),
    }
}

pub fn answer<T>(response: Result<Response<T>, Status>) -> Result<T> {
    response.map(Response::into_inner).map_err(failure)
}

pub async fn collect<T>(response: Result<Response<Streaming<T>>, Status>) -> Result<Vec<T>> {
    let (mut stream, mut items) = (answer(response)?, Vec::new());
    while let Some(item) = stream.message().await.map_err(failure)? {
        items.push(item);
    }
    Ok(items)
}

/// Pauses between tries, and says why once it has gone on for long enough to be noticed.
pub struct Waiting {
    backoff: Backoff,
    pub since: Instant,
    has_told: bool,
}

impl Waiting {
    pub fn new() -> Self {
        Self { backoff: Backoff::default(), since: Instant::now(), has_told: false }
    }

    pub fn quietly(self, is_quiet: bool) -> Self {
        Self { has_told: is_quiet, ..self }
    }

    pub async fn pause(&mut self, cause: Status) {
        if self.since.elapsed() >= NOTICEABLE && !std::mem::replace(&mut self.has_told, true) {
            say(format_args!("berth: trying again: {}", failure(cause)));
        }
        self.backoff.pause().await;
    }
}

/// Makes a call again until it gets an answer, good or bad.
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

/// Events, with no gap and no repeat however often the connection breaks.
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

    /// For a feed that follows a job, before that job's last event.
    pub async fn next_of_job(&mut self) -> Result<pb::Event> {
        self.next().await?.ok_or_else(|| anyhow!("the job's history ends early"))
    }

    /// Safe to cancel.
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
            waiting
                .get_or_insert_with(|| Waiting::new().quietly(self.is_quiet))
                .pause(status)
                .await;
        }
    }
}
