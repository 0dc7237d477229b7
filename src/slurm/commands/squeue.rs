//! `squeue`: lists jobs.

use anyhow::{Result, ensure};
use jiff::Timestamp;

use crate::{
    cli::{
        client::{MasterFlag, answer},
        output::print::print_line,
    },
    model::{CPUS, GPUS, MEM},
    rpc::pb,
    slurm::{
        format::Format,
        getopt, hostlist,
        job_id::SlurmId,
        job_list::{self, FILTER_OPTIONS, duration, partition, reason, state, timestamp},
    },
};

const OPTIONS: &str = "all,a array,r format,o= jobs,j= long,l noheader,h start";
const DEFAULT_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG_FORMAT: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

pub async fn run(words: &[String]) -> Result<u8> {
    let specs: Vec<_> = [OPTIONS, FILTER_OPTIONS].into_iter().flat_map(getopt::specs).collect();
    let (options, operands) = getopt::anywhere(&specs, words)?;
    ensure!(operands.is_empty(), "Unrecognized option: {}", operands.join(" "));
    let given =
        |wanted: &str| options.iter().rfind(|(name, _)| *name == wanted).map(|(_, v)| v.clone());
    let default = match (given("start"), given("long")) {
        (Some(_), _) => START_FORMAT,
        (_, Some(_)) => LONG_FORMAT,
        _ => DEFAULT_FORMAT,
    };
    let text =
        given("format").or(std::env::var("SQUEUE_FORMAT").ok()).unwrap_or(default.to_owned());
    let format = Format::parse(&text, |letter| title(letter).is_some())?;

    let mut client = MasterFlag::from_environment()?.connect().await?;
    let ids = SlurmId::list(&given("jobs").unwrap_or_default())?;
    let mut jobs = job_list::matching(&mut client, &ids, &options).await?;
    if jobs.is_empty() && ids.len() == 1 {
        ensure!(!job_list::named(&mut client, &ids).await?.is_empty(), "Invalid job id specified");
    }
    jobs.retain(|job| given("start").is_none() || state(job) == "PENDING");
    jobs.sort_by_cached_key(|job| (job.queue.clone(), state(job) != "PENDING", job.held));

    if given("noheader").is_none() {
        if given("long").is_some() {
            let now = jiff::tz::TimeZone::system().to_datetime(Timestamp::now());
            print_line(now.strftime("%a %b %d %H:%M:%S %Y"))?;
        }
        print_line(format.line(|letter| title(letter).unwrap_or_default().to_owned()))?;
    }
    for job in jobs {
        let mut nodes = Vec::new();
        if state(&job) != "PENDING" && format.has_any(&['N', 'R']) {
            let tasks = answer(client.get_job(pb::GetJobRequest { job: job.id }).await)?.tasks;
            nodes = job_list::nodes(&tasks);
        }
        print_line(format.line(|letter| value(&job, &nodes, letter)))?;
    }
    Ok(0)
}

fn title(letter: char) -> Option<&'static str> {
    Some(match letter {
        'i' | 'A' => "JOBID",
        'F' => "ARRAY_JOB_ID",
        'K' => "ARRAY_TASK_ID",
        'j' => "NAME",
        'u' => "USER",
        'P' => "PARTITION",
        'T' => "STATE",
        't' => "ST",
        'M' => "TIME",
        'l' => "TIME_LIMIT",
        'L' => "TIME_LEFT",
        'D' => "NODES",
        'C' => "CPUS",
        'm' => "MIN_MEMORY",
        'b' => "TRES_PER_NODE",
        'N' => "NODELIST",
        'R' => "NODELIST(REASON)",
        'r' => "REASON",
        'Y' => "SCHEDNODES",
        'a' => "ACCOUNT",
        'q' => "QOS",
        'k' => "COMMENT",
        'w' => "WCKEY",
        'V' => "SUBMIT_TIME",
        'S' => "START_TIME",
        'e' => "END_TIME",
        'Z' => "WORK_DIR",
        _ => return None,
    })
}

fn value(job: &pb::Job, nodes: &[String], letter: char) -> String {
    let each = |resource: &str| job.resources.get(resource).copied().unwrap_or(0).div_ceil(1000);
    let tag = |name: &str| job.tags.get(name).map_or("(null)", String::as_str).to_owned();
    let time = |millis: Option<i64>| millis.and_then(timestamp).unwrap_or("N/A".to_owned());
    let is_pending = state(job) == "PENDING";
    let now = Timestamp::now().as_millisecond();
    let started = job.started_ms.filter(|_| !is_pending);
    let limit = job.time_limit_ms.map(|limit| limit as i64);
    let left = job.deadline_ms.map(|deadline| deadline.saturating_sub(now)).or(limit);
    match letter {
        'i' => SlurmId::of(job).to_string(),
        'A' => job.id.to_string(),
        'F' => SlurmId::of(job).job.to_string(),
        'K' => SlurmId::of(job).index.map_or("N/A".to_owned(), |index| index.to_string()),
        'j' => job.name.clone(),
        'u' => job.user.clone(),
        'P' => partition(&job.queue).to_owned(),
        'T' => state(job).to_owned(),
        't' => job_list::short_state(job).to_owned(),
        'M' => duration(job_list::run_time_ms(job)),
        'l' => limit.map_or("UNLIMITED".to_owned(), duration),
        'L' => left.map_or("UNLIMITED".to_owned(), duration),
        'D' => job.task_count.to_string(),
        'C' => job_list::total(job, CPUS).to_string(),
        'm' if each(MEM) == 0 => "0".to_owned(),
        'm' if each(MEM) % 1024 == 0 => format!("{}G", each(MEM) / 1024),
        'm' => format!("{}M", each(MEM)),
        'b' if each(GPUS) == 0 => "N/A".to_owned(),
        'b' => format!("gres:gpu:{}", each(GPUS)),
        'R' if is_pending => format!("({})", reason(job)),
        'N' | 'R' => hostlist::compress(nodes),
        'r' => reason(job).to_owned(),
        'a' => tag("account"),
        'q' => tag("qos"),
        'k' => tag("comment"),
        'w' => tag("wckey"),
        'V' => time(Some(job.submitted_ms)),
        'S' => time(started.or(job.waiting.as_ref().and_then(|wait| wait.expected_start_ms))),
        'e' => time(job.ended_ms.or(job.deadline_ms)),
        'Z' => String::from_utf8_lossy(&job.workdir).into_owned(),
        _ => "(null)".to_owned(),
    }
}
