//! `sbatch`: submits a script.

use std::{
    io::{self, Read},
    path::{self, Path},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use tokio::time::timeout;

use crate::{
    cli::{
        attach::signals::Signals,
        client::{Client, MasterFlag, answer},
        commands::{submit::submit, wait::until_end},
        output::print::{print_line, say},
    },
    model::{JobId, JobSpec, NotifyOn, OsText, Target},
    rpc::pb,
    slurm::{
        allocation::{BATCH_VARIABLE, script_variable},
        array::{Array, Element},
        batch_command::BatchCommand,
        getopt::BadOption,
        header,
        job_options::{JobOptions, SBATCH},
        job_row::{JobRow, partition},
        mail,
        output::times::timestamp,
        submission::Submission,
        translation,
    },
};

/// Half of what a job's command and environment may take together.
const MAX_SCRIPT_BYTES: usize = 512 << 10;
/// Well within the kernel's limit for one variable.
const SCRIPT_PIECE_BYTES: usize = 64 << 10;
const OPTION_VARIABLES: &str = "SBATCH_ACCOUNT=account SBATCH_ARRAY_INX=array \
    SBATCH_CLUSTERS=clusters SBATCH_CONSTRAINT=constraint SBATCH_CPUS_PER_GPU=cpus-per-gpu \
    SBATCH_ERROR=error SBATCH_EXCLUSIVE=exclusive SBATCH_EXPORT=export SBATCH_GPUS=gpus \
    SBATCH_GPUS_PER_NODE=gpus-per-node SBATCH_GPUS_PER_TASK=gpus-per-task SBATCH_GRES=gres \
    SBATCH_GPU_BIND=gpu-bind SBATCH_DISTRIBUTION=distribution SBATCH_OVERCOMMIT=overcommit \
    SBATCH_INPUT=input SBATCH_JOB_NAME=job-name SBATCH_MEM_PER_CPU=mem-per-cpu \
    SBATCH_MEM_PER_GPU=mem-per-gpu SBATCH_MEM_PER_NODE=mem SBATCH_NO_REQUEUE=no-requeue \
    SBATCH_OPEN_MODE=open-mode SBATCH_OUTPUT=output SBATCH_PARTITION=partition SBATCH_QOS=qos \
    SBATCH_REQUEUE=requeue SBATCH_RESERVATION=reservation SBATCH_SIGNAL=signal \
    SBATCH_TIMELIMIT=time SBATCH_WAIT=wait SBATCH_WCKEY=wckey";

pub async fn run(words: &[String]) -> Result<u8> {
    let mut options = JobOptions::new(&SBATCH);
    let (flags, operands) = options.parse(words)?;
    let wrapped = flags.iter().rfind(|(name, _)| *name == "wrap").map(|(_, command)| command);
    let (script, default_name) = read_script(wrapped, operands.first())?;
    add_header(&mut options, &script)?;
    options.add_from_environment(OPTION_VARIABLES);
    options.add(flags, "");
    options.check_support()?;

    let mut client = MasterFlag::from_environment()?.connect().await?;
    let array: Option<Array> = options.value("array", str::parse)?;
    let output = if array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    let command = BatchCommand {
        name: options.text("job-name").unwrap_or(&default_name).to_owned(),
        script: operands.first().map(path::absolute).transpose()?.map(|p| p.display().to_string()),
        files: translation::files(&options, Some(output))?,
        arguments: operands.iter().skip(1).cloned().collect(),
    };
    let mut job = Submission::of(&mut client, &options, &default_name, command.words()?).await?;
    let throttle = &mut job.spec.placement.throttle;
    *throttle = throttle.take().or(array.as_ref().and_then(Array::throttle));
    array.iter().for_each(|array| array.set_variables(&mut job.variables));
    for (number, piece) in script.chunks(SCRIPT_PIECE_BYTES).enumerate() {
        job.spec
            .task
            .environment
            .push(OsText([script_variable(number).as_bytes(), b"=", piece].concat()));
    }
    if options.has("test-only") {
        return test(client, spec(&mut job, None)?).await;
    }
    let mut ids = Vec::new();
    if let Err(error) =
        submit_each(&client, job, array, mail::is_for_whole_array(&options), &mut ids).await
    {
        let first = ids.first().copied().unwrap_or_default();
        for job in ids.into_iter().rev() {
            if client.kill_job(pb::KillJobRequest { job, ..Default::default() }).await.is_err() {
                say(format_args!(
                    "sbatch: error: a part of the array is left: run `scancel {first}`"
                ));
                break;
            }
        }
        return Err(error.context("Batch job submission failed"));
    }
    if options.has("parsable") {
        print_line(ids[0])?;
    } else if !options.has("quiet") {
        print_line(format_args!("Submitted batch job {}", ids[0]))?;
    }
    let mut highest = 0;
    let mut signals = Signals::new(true)?;
    for job in ids.into_iter().filter(|_| options.has("wait")) {
        let end = tokio::select! {
            end = until_end(client.clone(), Target { job, index: None }) => end?,
            number = signals.next() => return Ok(128 + number),
        };
        if end.change != Some(pb::event::Change::JobState(pb::JobState::Completed as i32)) {
            highest = highest.max(u8::try_from(end.exit_code()).unwrap_or(1).max(1));
        }
    }
    Ok(highest)
}

/// Submits the job, or each element of its array, and adds their ids to `ids`.
async fn submit_each(
    client: &Client,
    mut job: Submission,
    array: Option<Array>,
    notifies_once: bool,
    ids: &mut Vec<JobId>,
) -> Result<()> {
    let indexes = array.map_or(vec![None], |array| array.indexes.into_iter().map(Some).collect());
    let mut signals = (indexes.len() > 1).then(|| Signals::new(true)).transpose()?;
    let last = indexes.last().copied().flatten();
    for index in indexes {
        // A signal is heeded only between two calls, so that `ids` has every job that was stored.
        if let Some(signals) = &mut signals {
            ensure!(timeout(Duration::ZERO, signals.next()).await.is_err(), "it was interrupted");
        }
        let mut spec =
            spec(&mut job, index.map(|index| Element { array: ids.first().copied(), index }))?;
        spec.notify.retain(|when| match when {
            NotifyOn::Start if notifies_once => ids.is_empty(),
            NotifyOn::End if notifies_once => index == last,
            _ => true,
        });
        let stored = submit(client, spec).await?;
        if stored.fits_no_agent && ids.is_empty() {
            say(format_args!("sbatch: warning: job {} will wait: {}", stored.job, stored.message));
        }
        ids.push(stored.job);
    }
    Ok(())
}

fn spec(job: &mut Submission, element: Option<Element>) -> Result<JobSpec> {
    job.batch.element = element;
    job.variables.set(BATCH_VARIABLE, serde_json::to_string(&job.batch)?);
    let mut spec = job.spec.clone();
    spec.task.environment.extend(job.variables.entries());
    spec.tags.extend(element.into_iter().flat_map(Element::tags));
    spec.check()?;
    Ok(spec)
}

/// Returns the script, and the name that its job gets by default.
fn read_script(wrapped: Option<&String>, path: Option<&String>) -> Result<(Vec<u8>, String)> {
    let (source, name): (Box<dyn Read>, _) = match (wrapped, path) {
        (Some(_), Some(_)) => bail!("Script arguments not permitted with --wrap option"),
        // The `:` keeps an #SBATCH line in the command from being read.
        (Some(command), None) => {
            (Box::new(io::Cursor::new(format!("#!/bin/sh\n:\n{command}\n"))), "wrap")
        }
        (None, Some(path)) => {
            let name = Path::new(path).file_name().and_then(|name| name.to_str());
            (Box::new(fs_err::File::open(path)?), name.unwrap_or(path))
        }
        (None, None) => (Box::new(io::stdin()), "sbatch"),
    };
    let mut script = Vec::new();
    source.take(MAX_SCRIPT_BYTES as u64 + 1).read_to_end(&mut script)?;
    ensure!(
        script.len() <= MAX_SCRIPT_BYTES,
        "a script may have 512 KiB\n  help: move its data to a file that it reads"
    );
    Ok((script, name.to_owned()))
}

fn add_header(options: &mut JobOptions, script: &[u8]) -> Result<()> {
    let header = header::read(script)?;
    for (number, words) in &header.lines {
        let origin = format!("line {number}");
        let (found, rest) = options.parse(words).with_context(|| origin.clone())?;
        if let Some(word) = rest.first() {
            bail!(BadOption(format!("{origin}: Invalid directive found in batch script: {word}")));
        }
        ensure!(
            found.iter().all(|(name, _)| *name != "wrap"),
            "{origin}: --wrap is only for the command line"
        );
        options.add(found, &origin);
    }
    if let Some(number) = header.first_foreign {
        say(format_args!(
            "sbatch: warning: Berth ignores #PBS and #BSUB lines, such as line {number}"
        ));
    }
    if let Some(number) = header.first_ignored {
        say(format_args!(
            "sbatch: warning: line {number} is only a comment, as in Slurm: it is indented, or follows a command"
        ));
    }
    Ok(())
}

async fn test(mut client: Client, spec: JobSpec) -> Result<u8> {
    let job =
        answer(client.check_job(pb::SubmitJobRequest::from(spec)).await)?.job.unwrap_or_default();
    let fits = job.waiting.as_ref().is_none_or(|wait| wait.reason() != pb::WaitReason::NoAgentFits);
    ensure!(fits, "Requested node configuration is not available: {}", job.message);
    let start = job.waiting.as_ref().map_or(Some(job.submitted_ms), |wait| wait.expected_start_ms);
    let cpus = JobRow::from(job.clone()).total().cpus;
    let partition = partition(&job.queue);
    match start.and_then(timestamp) {
        Some(start) => say(format_args!(
            "sbatch: Job 0 to start at {start} using {cpus} processors in partition {partition}"
        )),
        None => say(format_args!("sbatch: Job 0 has no estimate of its start: {}", job.message)),
    }
    Ok(0)
}
