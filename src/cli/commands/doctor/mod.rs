//! `berth doctor`: runs the checks in order, and prints their findings.

mod daemons;
mod fence;
mod finding;
mod host;
mod settings;

use anyhow::Result;
use serde::Serialize;

use self::finding::{Finding, Status};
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

pub async fn run(Args { json, master, host }: Args) -> Result<u8> {
    let root = host::root();
    let kernel = host::kernel();
    let can_make_cgroups = root.status == Status::Ok && kernel.status == Status::Ok;
    let cgroups = if can_make_cgroups {
        host::cgroups(&host)
    } else {
        Finding::skipped("root and a kernel that will do")
    };
    let (driver, inventory) = host::driver(&host).await;
    let nodes =
        inventory.as_ref().map_or_else(|| Finding::skipped("a driver with GPUs"), host::nodes);
    let fence = match cgroups.status {
        Status::Ok => Finding::from_result(fence::prove(host, inventory.is_some()).await),
        _ => Finding::skipped("cgroups"),
    };
    let logins = if root.status == Status::Ok { host::logins() } else { Finding::skipped("root") };
    let (master, agents) = daemons::check(&master).await;

    let checks = [
        ("root", root),
        ("kernel", kernel),
        ("cgroups", cgroups),
        ("driver", driver),
        ("nodes", nodes),
        ("fence", fence),
        ("logins", logins),
        ("settings", settings::check()),
        ("master", master),
        ("agents", agents),
    ];
    let checks = Vec::from(checks.map(|(check, finding)| Check { check, finding }));
    let ok = checks.iter().all(|check| check.finding.status != Status::Failed);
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
