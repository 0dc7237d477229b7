//! `sacct`: lists jobs, also those that have ended.

use anyhow::{Result, ensure};

use crate::{
    cli::{
        client::{Client, MasterFlag},
        output::print::print_line,
    },
    rpc::pb,
    slurm::{
        getopt::{self, Options},
        hostlist, job_list,
        job_row::{JobRow, partition},
        output::{
            record::memory,
            table::{Column, Table},
            times::{clock_time, limit, timestamp_or},
        },
        values::{self, CLUSTER},
    },
};

const OPTIONS: &str = "accounts,A= allclusters,L allocations,X allusers,a array brief,b clusters,M= \
    delimiter= endtime,E= fields= format,o= helpformat,e jobs,j= local name= \
    nodelist,N= noheader,n parsable,p parsable2,P partition,r= qos,q= starttime,S= state,s= user,u=";
const DEFAULT_FORMAT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF_FORMAT: &str = "JobID,State,ExitCode";
#[rustfmt::skip]
const FIELDS: [Column; 47] = [
    ("Account", 10), ("AllocCPUS", 10), ("AllocNodes", 10), ("AllocTRES", 10), ("Cluster", 10),
    ("Comment", 14), ("Constraints", 19), ("CPUTime", 10), ("CPUTimeRAW", 10), ("Elapsed", 10),
    ("ElapsedRaw", 10), ("End", 19), ("ExitCode", 8), ("JobID", -12), ("JobIDRaw", -12),
    ("JobName", 10), ("MaxRSS", 10), ("NCPUS", 10), ("NNodes", 8), ("NodeList", 15),
    ("Partition", 10), ("Priority", 10), ("QOS", 10), ("Reason", 22), ("ReqCPUS", 8),
    ("ReqMem", 10), ("ReqNodes", 8), ("ReqTRES", 10), ("Start", 19), ("State", 10),
    ("Submit", 19), ("Timelimit", 10), ("TimelimitRaw", 10), ("TotalCPU", 10), ("User", 9),
    ("WCKey", 10), ("WorkDir", 20), ("Reservation", 20),
    // Berth has no figure for these, and leaves them empty as Slurm does on a job's own line.
    ("AveCPU", 10), ("AveRSS", 10), ("AveVMSize", 10), ("MaxDiskRead", 12), ("MaxDiskWrite", 12),
    ("MaxVMSize", 10), ("NTasks", 8), ("SystemCPU", 10), ("UserCPU", 10),
];
/// The line of a job's script leaves these empty.
const ONLY_OF_JOB: [&str; 10] = [
    "Partition",
    "User",
    "QOS",
    "Timelimit",
    "TimelimitRaw",
    "Reason",
    "ReqMem",
    "ReqTRES",
    "Comment",
    "WorkDir",
];

pub async fn run(words: &[String]) -> Result<u8> {
    let (options, operands) = getopt::anywhere(&[OPTIONS], words)?;
    ensure!(operands.is_empty(), "Unknown arguments: {}", operands.join(" "));
    if options.has("helpformat") {
        print_line(FIELDS.map(|(name, _)| name).join("\n"))?;
        return Ok(0);
    }
    let default = if options.has("brief") { BRIEF_FORMAT } else { DEFAULT_FORMAT };
    let format = options.joined("format").or(options.joined("fields"));
    let format = format.or(std::env::var("SACCT_FORMAT").ok());
    let table = Table::new(format.as_deref().unwrap_or(default), &FIELDS, &options)?;

    let mut client = MasterFlag::from_environment()?.connect().await?;
    let mut rows = chosen_jobs(&mut client, options.clone()).await?;
    if !options.has("array") {
        rows = job_list::merge_arrays(rows);
    }
    job_list::add_tasks(&client, &mut rows).await?;
    table.print_header()?;
    for row in &rows {
        table.print_row(|name| value(row, name))?;
        if !options.has("allocations") && row.start_ms().is_some() && row.batch().is_some() {
            table.print_row(|name| value_of_script(row, name))?;
        }
    }
    Ok(0)
}

async fn chosen_jobs(client: &mut Client, mut options: Options) -> Result<Vec<JobRow>> {
    let mut rows = if let Some(list) = options.joined("jobs") {
        // As in Slurm, the id of a step also shows its job.
        let jobs = hostlist::entries(&list).filter_map(|id| id.split('.').next());
        job_list::named(client, &job_list::ids(&jobs.collect::<Vec<_>>().join(","))?).await?
    } else {
        if !options.has("user") && !options.has("allusers") && !nix::unistd::getuid().is_root() {
            options.0.push(("me", String::new()));
        }
        let since = values::moment(options.last("starttime").unwrap_or("midnight"))?;
        job_list::since(client, Some(since)).await?
    };
    job_list::filter(client, &mut rows, &options).await?;
    if let Some(until) = options.last("endtime").map(values::moment).transpose()? {
        rows.retain(|row| row.job.submitted_ms <= until);
    }
    Ok(rows)
}

fn usages(row: &JobRow) -> impl Iterator<Item = pb::Usage> {
    row.tasks.iter().filter_map(|task| task.attempts.last()?.usage)
}

fn value(row: &JobRow, field: &str) -> String {
    let (job, total) = (&row.job, row.total());
    let has_run = !row.nodes().is_empty();
    let cpu_time_ms = (row.run_time_ms() / 1000 * 1000).saturating_mul(total.cpus);
    match field {
        "JobID" => row.id(),
        "JobIDRaw" => row.raw_id().to_string(),
        "JobName" => job.name.clone(),
        "Partition" => partition(&job.queue).to_owned(),
        "Cluster" => CLUSTER.to_owned(),
        "Reservation" => row.placement().reservation,
        "Account" | "QOS" | "Comment" | "WCKey" => row.tag(&field.to_ascii_lowercase()),
        "AllocCPUS" | "NCPUS" | "ReqCPUS" => total.cpus.to_string(),
        "AllocNodes" if !has_run => "0".to_owned(),
        "AllocNodes" | "NNodes" | "ReqNodes" => job.task_count.to_string(),
        "AllocTRES" if !has_run => String::new(),
        "AllocTRES" | "ReqTRES" => {
            let mut parts = total.parts();
            parts.sort();
            parts.join(",")
        }
        "ReqMem" => memory(total.mib),
        "Constraints" => row.placement().features.join("&"),
        "Priority" => row.placement().priority.to_string(),
        "NodeList" if !has_run => "None assigned".to_owned(),
        "NodeList" => row.node_list(),
        "State" if job.state() == pb::JobState::Killing => "CANCELLED".to_owned(),
        "State" if row.state() == "COMPLETING" => "RUNNING".to_owned(),
        "State" => row.state().to_owned(),
        "Reason" => row.reason().to_owned(),
        "ExitCode" => row.exit_code(),
        "User" => job.user.clone(),
        "WorkDir" => row.workdir(),
        "Elapsed" => clock_time(row.run_time_ms()),
        "ElapsedRaw" => (row.run_time_ms() / 1000).to_string(),
        "CPUTime" => clock_time(cpu_time_ms),
        "CPUTimeRAW" => (cpu_time_ms / 1000).to_string(),
        "TotalCPU" => {
            clock_time(usages(row).map(|usage| usage.cpu_ms()).fold(0, u64::saturating_add))
        }
        "Timelimit" => limit(job.time_limit_ms, clock_time),
        "TimelimitRaw" => limit(job.time_limit_ms, |ms| ms.div_ceil(60_000).to_string()),
        "Submit" => timestamp_or(Some(job.submitted_ms), "Unknown"),
        "Start" => timestamp_or(row.start_ms(), "Unknown"),
        "End" => timestamp_or(job.ended_ms, "Unknown"),
        _ => String::new(),
    }
}

/// The line `JOB.batch`. What it has used counts the job's steps too.
fn value_of_script(row: &JobRow, field: &str) -> String {
    match field {
        "JobID" | "JobIDRaw" => value(row, field) + ".batch",
        "JobName" => "batch".to_owned(),
        "MaxRSS" => {
            let peak = usages(row).filter_map(|usage| usage.peak_memory_bytes).max();
            peak.map(|bytes| format!("{}K", bytes / 1024)).unwrap_or_default()
        }
        _ if ONLY_OF_JOB.contains(&field) => String::new(),
        _ => value(row, field),
    }
}
