//! `berth ssh` and `berth ssh-config`. The user's own `ssh` runs `berth ssh-proxy` in place of a TCP
//! connection, and that runs `sshd.sh` in the task, as `berth exec` would.

mod key;
mod options;

use std::{ffi::OsString, os::unix::process::CommandExt, path::PathBuf, process::Command};

use anyhow::{Result, bail};

use crate::{
    cli::{
        attach::exec,
        client::{MasterFlag, answer},
        output::print::print_line,
        saved_login,
    },
    model::{Target, TargetError},
    os::accounts,
    rpc::{
        Credentials,
        pb::{self, identity_service_client::IdentityServiceClient},
    },
};

/// Follows a task's id in its host name, as in `42.3.berth`.
const DOMAIN: &str = ".berth";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    master: MasterFlag,
    /// Give COMMAND a terminal too
    #[arg(short, long)]
    tty: bool,
    /// Forward a port, as ssh's own -L does
    #[arg(short = 'L', value_name = "LOCAL:HOST:PORT")]
    forwards: Vec<OsString>,
    /// A task, such as 42.3; a job stands for its first task
    task: Target,
    /// As with ssh, your shell there reads it [default: that shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct ConfigArgs {
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(clap::Args)]
pub struct ProxyArgs {
    #[command(flatten)]
    master: MasterFlag,
    #[arg(long)]
    key: PathBuf,
    #[arg(value_parser = parse_host)]
    host: Target,
}

fn parse_host(host: &str) -> Result<Target, TargetError> {
    host.strip_suffix(DOMAIN).unwrap_or(host).parse()
}

/// Becomes `ssh`, and so returns only with an error.
pub async fn run(Args { master, tty, forwards, task, command }: Args) -> Result<u8> {
    let request = pb::GetJobRequest { job: task.job };
    let job = answer(master.connect().await?.get_job(request).await)?.job.unwrap_or_default();
    let mut ssh = Command::new("ssh");
    for option in options::for_user(&job.user, &master)? {
        ssh.arg("-o").arg(option);
    }
    for forward in forwards {
        ssh.arg("-L").arg(forward);
    }
    ssh.args(tty.then_some("-t")).arg("--").arg(format!("{}{DOMAIN}", task.first_task()));
    bail!("cannot run ssh: {}\n  help: install openssh-client", ssh.args(command).exec())
}

pub async fn config(ConfigArgs { master }: ConfigArgs) -> Result<u8> {
    let options = options::for_user(&own_name(&master).await?, &master)?;
    print_line(format_args!("Host *{DOMAIN}\n  {}", options.join("\n  ")))?;
    Ok(0)
}

/// The caller's name in the cluster, which on a laptop need not be their name there.
async fn own_name(master: &MasterFlag) -> Result<String> {
    let route = saved_login::route_to(master.address()?);
    if !route.is_remote() {
        return Ok(accounts::resolver().name_of(nix::unistd::geteuid().as_raw()).await?);
    }
    // A certificate names only a key. The master says whose that is when it renews one.
    let mut identity = IdentityServiceClient::new(master.channel().await?);
    let key = Credentials::load(&route.credentials)?.key;
    let request = rcgen::CertificateParams::default().serialize_request(&key)?.der().to_vec();
    Ok(answer(identity.renew(pb::RenewRequest { request }).await)?.holder)
}

pub async fn proxy(ProxyArgs { master, key, host }: ProxyArgs) -> Result<u8> {
    key::create_if_missing(&key)?;
    let shell = ["/bin/sh", "-c", include_str!("sshd.sh"), "berth-sshd"].map(Vec::from);
    let command = shell.into_iter().chain([key::public_key(&key)?]).collect();
    let start = crate::rpc::pb::ExecStart { command, ..Default::default() };
    exec::run(master.connect().await?, host.first_task(), start, false).await
}
