//! `squeue`: lists jobs.

use std::env;

use anyhow::{Context, Result, ensure};

use crate::{
    cli::{client::MasterFlag, output::print::print_line},
    model::{CPUS, GPUS, MEM, Time},
    slurm::{
        getopt::{self, Options},
        hostlist,
        job_id::SlurmId,
        job_list::{self, FILTER_OPTIONS},
        job_row::{JobRow, partition},
        output::{
            format::{Fields, Format},
            record::{memory, or_null},
            times::{date_line, duration, limit, timestamp_or},
        },
    },
};

const OPTIONS: &str = "all,a array,r clusters,M= format,o= Format,O= jobs,j= local long,l \
    noheader,h sort,S= start";
const OPTION_VARIABLES: &str = "SQUEUE_ACCOUNT=account SQUEUE_ARRAY=array SQUEUE_NAMES=name \
    SQUEUE_PARTITION=partition SQUEUE_QOS=qos SQUEUE_SORT=sort SQUEUE_STATES=states SQUEUE_USERS=user";
const FIELDS: Fields = Fields(
    "JobArrayID,i,JOBID JobID,A,JOBID ArrayJobID,F,ARRAY_JOB_ID ArrayTaskID,K,ARRAY_TASK_ID \
    Name,j,NAME UserName,u,USER Partition,P,PARTITION State,T,STATE StateCompact,t,ST \
    TimeUsed,M,TIME TimeLimit,l,TIME_LIMIT TimeLeft,L,TIME_LEFT NumNodes,D,NODES NumCPUs,C,CPUS \
    MinCpus,c,MIN_CPUS MinMemory,m,MIN_MEMORY tres-per-node,b,TRES_PER_NODE gres,,TRES_PER_NODE \
    tres-alloc,,TRES_ALLOC tres,,TRES_ALLOC NodeList,N,NODELIST ReasonList,R,NODELIST(REASON) \
    Reason,r,REASON BatchHost,B,EXEC_HOST ReqNodes,n,REQ_NODES ExcNodes,x,EXC_NODES \
    SchedNodes,Y,SCHEDNODES Account,a,ACCOUNT QOS,q,QOS Comment,k,COMMENT WCKey,w,WCKEY \
    SubmitTime,V,SUBMIT_TIME StartTime,S,START_TIME EndTime,e,END_TIME WorkDir,Z,WORK_DIR \
    Command,o,COMMAND Dependency,E,DEPENDENCY Feature,f,FEATURES PriorityLong,Q,PRIORITY \
    Priority,p,PRIORITY Nice,y,NICE Reservation,v,RESERVATION StdOut,,STDOUT StdErr,,STDERR \
    RestartCnt,,RESTART_COUNT",
);
const DEFAULT_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG_FORMAT: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
/// The fields that take a further call for each job.
const OF_TASKS: [&str; 8] = [
    "NodeList",
    "ReasonList",
    "BatchHost",
    "TimeUsed",
    "StartTime",
    "StdOut",
    "StdErr",
    "RestartCnt",
];

pub async fn run(words: &[String]) -> Result<u8> {
    let (options, operands) = getopt::anywhere(&[OPTIONS, FILTER_OPTIONS], words)?;
    let options = options.or_from_environment(OPTION_VARIABLES);
    ensure!(operands.is_empty(), "Unrecognized option: {}", operands.join(" "));
    let format = format(&options)?;
    let mut client = MasterFlag::from_environment()?.connect().await?;
    let ids = job_list::ids(options.last("jobs").unwrap_or_default())?;
    let mut rows = job_list::matching(&mut client, &ids, &options).await?;
    if rows.is_empty() && ids.len() == 1 {
        ensure!(!job_list::named(&mut client, &ids).await?.is_empty(), "Invalid job id specified");
    }
    rows.retain(|row| !options.has("start") || row.is_pending());
    if !options.has("array") {
        rows = job_list::merge_arrays(rows);
    }
    if format.names().any(|name| OF_TASKS.contains(&name)) {
        job_list::add_tasks(&client, &mut rows).await?;
    }
    rows.sort_by_key(|row| row.job.held);
    let default_order = if options.has("start") { "S" } else { "P,t,-p" };
    sort(&mut rows, options.last("sort").unwrap_or(default_order))?;

    if !options.has("noheader") {
        if options.has("long") {
            print_line(date_line())?;
        }
        print_line(format.header())?;
    }
    rows.iter().try_for_each(|row| print_line(format.line(|name| value(row, name))))?;
    Ok(0)
}

fn format(options: &Options) -> Result<Format> {
    let default = match (options.has("start"), options.has("long")) {
        (true, _) => START_FORMAT,
        (_, true) => LONG_FORMAT,
        _ => DEFAULT_FORMAT,
    };
    if let Some(letters) = options.last("format") {
        Format::by_letters(letters, FIELDS)
    } else if let Some(names) = options.last("Format") {
        Format::by_names(names, FIELDS)
    } else if let (Ok(names), Err(_)) = (env::var("SQUEUE_FORMAT2"), env::var("SQUEUE_FORMAT")) {
        Format::by_names(&names, FIELDS)
    } else {
        Format::by_letters(env::var("SQUEUE_FORMAT").as_deref().unwrap_or(default), FIELDS)
    }
}

/// `order` is a list of letters, each after a `-` if it descends.
fn sort(rows: &mut [JobRow], order: &str) -> Result<()> {
    for key in order.split(',').rev() {
        let letter = key.trim_start_matches(['-', '+']).chars().next();
        let name = FIELDS.by_letter(letter.context("--sort has an empty field")?)?.name;
        let rank = |row: &JobRow| {
            let text =
                if name == "JobArrayID" { row.raw_id().to_string() } else { value(row, name) };
            // Of two durations, the longer text is the longer time.
            let length =
                text.starts_with(|c: char| c.is_ascii_digit()).then_some(text.len() as i64);
            (text.parse().ok().or(length).unwrap_or(i64::MAX), text)
        };
        if key.starts_with('-') {
            rows.sort_by_cached_key(|row| std::cmp::Reverse(rank(row)));
        } else {
            rows.sort_by_cached_key(rank);
        }
    }
    Ok(())
}

fn value(row: &JobRow, field: &str) -> String {
    let job = &row.job;
    let left = job.deadline_ms.map(|end| end.saturating_sub(Time::now().0).max(0).unsigned_abs());
    match field {
        "JobArrayID" => row.id(),
        "JobID" => row.raw_id().to_string(),
        "ArrayJobID" => SlurmId::of(job).job.to_string(),
        "ArrayTaskID" => row.index_list().unwrap_or("N/A".to_owned()),
        "Name" => job.name.clone(),
        "UserName" => job.user.clone(),
        "Partition" => partition(&job.queue).to_owned(),
        "State" => row.state().to_owned(),
        "StateCompact" => row.short_state().to_owned(),
        "TimeUsed" => duration(row.run_time_ms()),
        "TimeLimit" => limit(job.time_limit_ms, duration),
        "TimeLeft" => limit(left.or(job.time_limit_ms), duration),
        "NumNodes" => job.task_count.to_string(),
        "NumCPUs" => row.total().cpus.to_string(),
        "MinCpus" => row.per_node(CPUS).to_string(),
        "MinMemory" => memory(row.per_node(MEM)),
        "tres-per-node" | "gres" if row.per_node(GPUS) == 0 => "N/A".to_owned(),
        "tres-per-node" | "gres" => format!("gres:gpu:{}", row.per_node(GPUS)),
        "tres-alloc" | "tres" => row.total().text(),
        "ReasonList" if row.is_pending() => format!("({})", row.reason()),
        "NodeList" | "ReasonList" => row.node_list(),
        "Reason" => row.reason().to_owned(),
        "BatchHost" => row.nodes().into_iter().next().unwrap_or("n/a".to_owned()),
        "ReqNodes" => row.placement().on,
        "ExcNodes" => hostlist::compress(&row.placement().exclude),
        "Reservation" => or_null(row.placement().reservation),
        "Account" | "QOS" | "Comment" | "WCKey" => or_null(row.tag(&field.to_ascii_lowercase())),
        "SubmitTime" => timestamp_or(Some(job.submitted_ms), "N/A"),
        "StartTime" => timestamp_or(row.start_or_estimate_ms(), "N/A"),
        "EndTime" => timestamp_or(job.ended_ms.or(job.deadline_ms), "N/A"),
        "WorkDir" => row.workdir(),
        "Command" => or_null(row.command()),
        "Dependency" => or_null(row.dependency()),
        "Feature" => or_null(row.placement().features.join("&")),
        "Priority" | "PriorityLong" => row.placement().priority.to_string(),
        "Nice" => row.placement().priority.saturating_neg().to_string(),
        "StdOut" => or_null(row.paths().map(|[_, output, _]| output).unwrap_or_default()),
        "StdErr" => or_null(row.paths().map(|[.., error]| error).unwrap_or_default()),
        "RestartCnt" => row.restarts().to_string(),
        _ => "(null)".to_owned(),
    }
}
