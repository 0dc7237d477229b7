//! `berth doctor`.

mod daemons;
mod fence;
mod host;
mod settings;

use anyhow::Result;
use serde::Serialize;

use crate::{
    cli::{
        client::MasterFlag,
        flags::host::HostFlags,
        output::print::{print_json, print_line},
    },
    model::printable,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print an object to attach to a bug report
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
    #[command(flatten, next_help_heading = "As given to the agent")]
    host: HostFlags,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
    /// An earlier failure rules it out.
    Skipped,
}

#[derive(Serialize)]
struct Finding {
    status: Status,
    detail: String,
    remedy: Option<String>,
}

#[derive(Serialize)]
struct Check {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    version: &'static str,
    checks: Vec<Check>,
}

impl Finding {
    fn ok(detail: impl Into<String>) -> Self {
        Self { status: Status::Ok, detail: detail.into(), remedy: None }
    }

    fn skipped(after: &str) -> Self {
        Self { status: Status::Skipped, ..Self::ok(format!("needs {after}")) }
    }

    /// Takes the remedy from the error's `help:` line.
    fn failed(error: impl std::fmt::Display) -> Self {
        let text = format!("{error:#}");
        let unknown = "mend that cause, or report it with the output of `berth doctor --json`";
        let (detail, remedy) = text.split_once("\n  help: ").unwrap_or((&text, unknown));
        Self { status: Status::Failed, detail: detail.to_owned(), remedy: Some(remedy.to_owned()) }
    }

    fn warning(error: impl std::fmt::Display) -> Self {
        Self { status: Status::Warning, ..Self::failed(error) }
    }

    fn of(result: Result<String>) -> Self {
        result.map_or_else(Self::failed, Self::ok)
    }
}

pub async fn run(Args { json, master, host }: Args) -> Result<u8> {
    let (root, kernel) = (host::root(), host::kernel());
    let may_contain = root.status == Status::Ok && kernel.status == Status::Ok;
    let cgroups = if may_contain {
        host::cgroups(&host)
    } else {
        Finding::skipped("root and a kernel that will do")
    };
    let (driver, inventory) = host::driver(&host).await;
    let nodes =
        inventory.as_ref().map_or_else(|| Finding::skipped("a driver with GPUs"), host::nodes);
    let fence = match cgroups.status {
        Status::Ok => Finding::of(fence::prove(host, inventory.is_some()).await),
        _ => Finding::skipped("cgroups"),
    };
    let logins = if root.status == Status::Ok { host::logins() } else { Finding::skipped("root") };
    let (master, agents) = daemons::check(&master).await;

    let names = [
        "root", "kernel", "cgroups", "driver", "nodes", "fence", "logins", "settings", "master",
        "agents",
    ];
    let findings =
        [root, kernel, cgroups, driver, nodes, fence, logins, settings::check(), master, agents];
    let ok = findings.iter().all(|finding| finding.status != Status::Failed);
    let checks =
        names.into_iter().zip(findings).map(|(check, finding)| Check { check, finding }).collect();
    let report = Report { ok, version: env!("CARGO_PKG_VERSION"), checks };
    if json {
        print_json(&report)?;
    } else {
        for Check { check, finding: Finding { status, detail, remedy } } in &report.checks {
            print_line(format_args!("{status:<8} {check:<8} {}", printable(detail)))?;
            if let Some(remedy) = remedy {
                print_line(format_args!("{:18}help: {}", "", printable(remedy)))?;
            }
        }
    }
    Ok(u8::from(!ok))
}
