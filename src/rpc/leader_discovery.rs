//! Finds the leader among several masters, by connecting to all of them at once.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{task::JoinSet, time::timeout};
use tokio_rustls::rustls::ClientConfig;

use super::{CodedError, ErrorCode, tls, transport::Io};
use crate::model::units::MAX_DURATION;

/// How long the other hosts still have once a standby has answered, which shows that the network
/// works. Until then each has the longer `CONNECT_TIMEOUT` of [`tls::connect`].
const TIMEOUT_AFTER_STANDBY: Duration = Duration::from_secs(1);

struct Failure {
    host: String,
    error: io::Error,
}

impl Failure {
    fn coded(&self) -> Option<&CodedError> {
        CodedError::in_sources(&self.error)
    }

    fn expects_leader(&self) -> bool {
        self.coded().is_some_and(|coded| coded.code.expects_leader())
    }

    /// The leader's address, if this host is a standby that gave it.
    fn redirect(&self) -> Option<&String> {
        match &self.coded()?.code {
            ErrorCode::Standby { leader_address } => leader_address.as_ref(),
            _ => None,
        }
    }

    /// The lower the rank, the more the failure says about the cluster as a whole.
    fn rank(&self) -> u8 {
        if self.coded().is_some_and(|coded| !coded.code.is_not_leader()) {
            0
        } else if self.expects_leader() {
            1
        } else if self.coded().is_some() {
            2
        } else if self.error.kind() == io::ErrorKind::PermissionDenied {
            3
        } else {
            4
        }
    }

    fn into_error_naming_host(self) -> io::Error {
        match self.coded() {
            Some(coded) => coded.clone().with_context(&self.host).into(),
            None => io::Error::new(self.error.kind(), format!("{}: {}", self.host, self.error)),
        }
    }
}

/// Follows at most one redirect to a host that is not in `hosts`. If no host leads, returns the
/// most informative of their errors.
pub async fn connect_to_leader(hosts: Vec<String>, config: Arc<ClientConfig>) -> io::Result<Io> {
    let has_reached_leader = Arc::new(AtomicBool::new(false));
    let connect = |host: String| {
        let config = config.clone();
        let has_reached_leader = has_reached_leader.clone();
        async move {
            let on_leader = move || has_reached_leader.store(true, Relaxed);
            tls::connect(&host, config, on_leader).await.map_err(|error| Failure { host, error })
        }
    };
    let mut attempts: JoinSet<_> = hosts.iter().cloned().map(connect).collect();
    let mut failures: Vec<Failure> = Vec::new();
    let mut has_followed_redirect = false;
    loop {
        let has_reached_standby = failures.iter().any(Failure::expects_leader);
        let limit = if has_reached_standby { TIMEOUT_AFTER_STANDBY } else { MAX_DURATION };
        let failure = match timeout(limit, attempts.join_next()).await {
            Ok(Some(attempt)) => match attempt? {
                Ok(stream) => return Ok(stream),
                Err(failure) => failure,
            },
            // The leader is slow to admit callers when a whole fleet reconnects.
            Err(_) if has_reached_leader.load(Relaxed) => continue,
            Ok(None) | Err(_) => break,
        };
        if let Some(leader) = failure.redirect()
            && !has_followed_redirect
            && !hosts.contains(leader)
        {
            has_followed_redirect = true;
            attempts.spawn(connect(leader.clone()));
        }
        failures.push(failure);
    }
    let best = failures.into_iter().min_by_key(|failure| (failure.rank(), failure.host.clone()));
    let best = best.ok_or(io::ErrorKind::NotFound)?;
    Err(if hosts.len() == 1 { best.error } else { best.into_error_naming_host() })
}
