//! Where the master is, as `--master` gives it: a Unix socket, or a list of hosts.

use std::{fmt, path::PathBuf, str::FromStr};

use crate::model::{AgentInfo, printable};

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Socket(PathBuf),
    /// Each is `HOST:PORT`.
    Hosts(Vec<String>),
}

#[derive(Debug, thiserror::Error)]
#[error("`{}` is not HOST:PORT; write an IPv6 address in [], and a socket's path with a /", printable(.0))]
pub struct AddressError(String);

/// Returns an IPv6 address without its brackets.
pub fn split_host_port(text: &str) -> Result<(&str, u16), AddressError> {
    let error = || AddressError(text.to_owned());
    let (host, port) = text.rsplit_once(':').ok_or_else(error)?;
    let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(in_brackets) => in_brackets,
        None if host.contains(':') => return Err(error()),
        None => host,
    };
    if !AgentInfo::is_valid_address(host) {
        return Err(error());
    }
    Ok((host, port.parse().map_err(|_| error())?))
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let is_url = text.contains("://");
        if !is_url && (text.contains('/') || !text.contains(':')) {
            return Ok(Self::Socket(text.into()));
        }
        let mut hosts = Vec::new();
        for host in text.split([',', '\n']).map(str::trim).filter(|host| !host.is_empty()) {
            split_host_port(host)?;
            hosts.push(host.to_owned());
        }
        Ok(Self::Hosts(hosts))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => path.display().fmt(f),
            Self::Hosts(hosts) => hosts.join(",").fmt(f),
        }
    }
}
