//! Parsers for the values of the daemons' flags.

use std::{
    io::{BufRead, BufReader, Read},
    os::unix::fs::MetadataExt,
    path::{Component, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    containerizer::DeviceControl,
    model::{
        AgentInfo,
        units::{parse_bytes, parse_duration},
    },
    rpc::{Token, split_host_port},
    spool::MIN_OUTPUT_CAP,
};

/// Parses a token. Unlike clap's own parsers, it does not quote the secret in its error.
#[derive(Clone)]
pub struct TokenParser;

impl clap::builder::TypedValueParser for TokenParser {
    type Value = Token;

    fn parse_ref(
        &self,
        command: &clap::Command,
        _: Option<&clap::Arg>,
        text: &std::ffi::OsStr,
    ) -> Result<Token, clap::Error> {
        let invalid = |error| command.clone().error(clap::error::ErrorKind::InvalidValue, error);
        text.to_string_lossy().parse().map_err(invalid)
    }
}

pub fn feature(text: &str) -> Result<String> {
    Ok(agent_name(text.trim())?.to_ascii_lowercase())
}

pub fn agent_name(text: &str) -> Result<String> {
    ensure!(AgentInfo::is_valid_name(text), "a name is made of letters, digits, `.`, `-` and `_`");
    Ok(text.to_owned())
}

pub fn address(text: &str) -> Result<String> {
    ensure!(
        AgentInfo::is_valid_address(text),
        "expected a host's name or an IP address, with no port"
    );
    Ok(text.to_owned())
}

/// Takes a uid or a user's name.
pub fn uid(text: &str) -> Result<u32> {
    match text.parse() {
        Ok(uid) => Ok(uid),
        Err(_) => {
            Ok(nix::unistd::User::from_name(text)?.context("there is no such user")?.uid.as_raw())
        }
    }
}

pub fn device_control(text: &str) -> Result<DeviceControl> {
    text.parse().ok().context("expected v1 or ebpf")
}

pub fn cgroup_path(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    if path.components().any(|part| part == Component::ParentDir) {
        bail!("a cgroup's path cannot contain `..`");
    } else if path.starts_with("/sys/fs/cgroup") {
        bail!("give the path within the hierarchy, as /proc/self/cgroup shows it");
    }
    Ok(path)
}

fn at_least(least: Duration, text: &str) -> Result<Duration> {
    let duration = parse_duration(text)?;
    ensure!(duration >= least, "the least is {least:?}");
    Ok(duration)
}

/// A timeout, or the interval of something periodic.
pub fn period(text: &str) -> Result<Duration> {
    at_least(Duration::from_millis(100), text)
}

pub fn certificate_lifetime(text: &str) -> Result<Duration> {
    at_least(Duration::from_secs(5), text)
}

pub fn host_port(text: &str) -> Result<String> {
    ensure!(split_host_port(text).is_ok(), "expected HOST:PORT, such as 0.0.0.0:7070 or [::]:7070");
    Ok(text.to_owned())
}

/// Takes `HOST:PORT`, or a bare port on loopback.
pub fn page_address(text: &str) -> Result<String> {
    match text.trim_start_matches(':').parse::<u16>() {
        Ok(port) => Ok(format!("127.0.0.1:{port}")),
        Err(_) => host_port(text),
    }
}

/// How long something is kept.
pub fn retention(text: &str) -> Result<Duration> {
    at_least(Duration::from_secs(1), text)
}

pub fn output_cap(text: &str) -> Result<u64> {
    let bytes = parse_bytes(text)?;
    ensure!(bytes >= MIN_OUTPUT_CAP, "the least is {}K", MIN_OUTPUT_CAP >> 10);
    Ok(bytes)
}

pub fn folder(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    ensure!(path.is_dir(), "there is no such folder");
    Ok(path)
}

/// A daemon runs it, so nobody else may be able to change it.
pub fn hook(text: &str) -> Result<PathBuf> {
    let path = fs_err::canonicalize(text)?;
    ensure!(path.is_file() && path.metadata()?.mode() & 0o111 != 0, "it is not an executable file");
    for part in path.ancestors() {
        let found = fs_err::metadata(part)?;
        let is_trusted = [0, rustix::process::geteuid().as_raw()].contains(&found.uid());
        let is_sticky = found.is_dir() && found.mode() & libc::S_ISVTX != 0;
        ensure!(
            is_trusted && (found.mode() & 0o022 == 0 || is_sticky),
            "another user could change it; give {} to root, and run `chmod go-w` on that",
            part.display()
        );
    }
    let first_line =
        BufReader::new(fs_err::File::open(&path)?).take(256).split(b'\n').next().transpose()?;
    ensure!(
        !first_line.is_some_and(|line| line.starts_with(b"#!") && line.ends_with(b"\r")),
        "its lines end with CRLF; save it with LF"
    );
    Ok(path)
}
