//! Generates load for a real master, over its socket. `benches/compare` drives it.
//!
//! `fleet agents SOCKET COUNT` runs that many simulated agents, each with its own connection.
//! `fleet jobs SOCKET JOBS TASKS-EACH` submits jobs, and ends when all have completed.
//! `fleet queue SOCKET JOBS TASKS-EACH` only submits them.

mod agent;
mod jobs;

use anyhow::{Result, bail};
use tonic::transport::{Channel, Endpoint};

#[allow(clippy::all, dead_code)]
mod pb {
    tonic::include_proto!("berth.v1");
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    let (_, hard_limit) = getrlimit(RLIMIT_NOFILE)?;
    setrlimit(RLIMIT_NOFILE, hard_limit, hard_limit)?;
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["agents", socket, count] => agent::simulate(socket, count.parse()?).await,
        ["jobs", socket, jobs, tasks] => {
            jobs::run(connect(socket).await?, jobs.parse()?, tasks.parse()?).await
        }
        ["queue", socket, jobs, tasks] => {
            jobs::queue(connect(socket).await?, jobs.parse()?, tasks.parse()?).await
        }
        _ => bail!("usage: fleet agents SOCKET COUNT, or fleet jobs|queue SOCKET JOBS TASKS-EACH"),
    }
}

async fn connect(socket: &str) -> Result<Channel> {
    Ok(Endpoint::from_shared(format!("unix://{socket}"))?.connect().await?)
}
