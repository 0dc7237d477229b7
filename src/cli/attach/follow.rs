//! Passes a job's output through as it comes, for `run` and `logs -f`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{Mutex, oneshot},
    task::JoinSet,
};

use super::{launch_progress::LaunchProgress, output_reader::OutputReader, stdin};
use crate::{
    cli::{
        client::{Client, EventFeed},
        output::{json, lines::LineFlags, print::say, tty},
    },
    model::{JobState, OutputRange, Target, TaskId, units::MAX_DURATION},
    rpc::{
        WireEnum,
        pb::{self, event::Change},
    },
};

/// While this many attempts have ended and are still being printed, no further events are read.
const MAX_BACKLOG: usize = 64;
/// How long to wait for the rest of the output after TASK_GONE, since its host may never answer.
const GONE_OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);

/// Which changes of a task's state are printed on stderr.
#[derive(Clone, Copy, PartialEq)]
pub enum Narration {
    None,
    /// Only what the task could not say itself, such as that it ran out of memory.
    Errors,
    /// Every change that has a message. TASK_STAGING is printed only if the job has had to wait.
    Progress {
        has_waited: bool,
    },
}

pub struct Follower {
    pub client: Client,
    pub target: Target,
    pub only_attempt: Option<u32>,
    /// For `--tail`: the number of lines, and by task index the attempt to which that applies.
    /// Earlier attempts are skipped.
    pub tail: Option<(u64, BTreeMap<u32, u32>)>,
    /// Make the task wait for this reader, rather than drop output that is unread.
    pub hold: bool,
    pub lines: LineFlags,
    pub narration: Narration,
    pub takes_input: bool,
    pub has_terminal: bool,
    pub shows_slow_launches: bool,
    /// Set if the job has an image: what has been printed of why it waits.
    pub image_wait: Option<String>,
}

impl Follower {
    pub fn new(client: Client, target: Target) -> Self {
        Self {
            client,
            target,
            only_attempt: None,
            tail: None,
            hold: false,
            lines: LineFlags::default(),
            narration: Narration::None,
            takes_input: false,
            has_terminal: false,
            shows_slow_launches: false,
            image_wait: None,
        }
    }

    /// Returns the event that ended the target, once all output has been written.
    pub async fn until_end(self) -> Result<pb::Event> {
        let mut events = EventFeed::of_job(self.client.clone(), self.target.job);
        events.is_quiet = self.narration == Narration::Errors;
        let mut printers = Printers::new(self.narration);
        let mut input = Input::default();
        let mut launches =
            LaunchProgress::new(self.client.clone(), self.target.job, self.image_wait.clone());
        let end = loop {
            let has_room = printers.has_room();
            let event = tokio::select! {
                Some(done) = printers.running.join_next() => {
                    done??;
                    continue;
                }
                () = launches.poll_and_print(), if self.shows_slow_launches => continue,
                event = events.next_of_job(), if has_room => event?,
            };
            let task = match event.change {
                Some(Change::Task(task)) if self.target.includes(task.index) => task,
                Some(Change::JobState(_)) if ends(&event, self.target) => break event,
                Some(Change::Action(action)) if action == pb::JobAction::Idle as i32 => {
                    say(format_args!("warning: {}", event.message));
                    continue;
                }
                _ => continue,
            };
            launches.on_task_state(task.index, task.state());
            self.attach_if_due(task, &mut printers, &mut input)?;
            printers.on_task_event(task, &event);
            if ends(&event, self.target)
                || (task.attempt_ended && self.is_last_wanted_attempt(task.attempt))
            {
                break event;
            }
        };
        while let Some(done) = printers.running.join_next().await {
            done??;
        }
        Ok(end)
    }

    /// Starts to copy an attempt's output and input, if this change of its state is the time to.
    fn attach_if_due(
        &self,
        task: pb::TaskChange,
        printers: &mut Printers,
        input: &mut Input,
    ) -> Result<()> {
        // A terminal becomes raw only once the command runs, so that Ctrl-C still ends the wait for
        // it. The output waits too, since it has its own carriage returns.
        let due_state = match self.has_terminal {
            true => pb::TaskState::TaskRunning,
            false => pb::TaskState::TaskStarting,
        };
        let id = TaskId { job: self.target.job, index: task.index };
        // An attempt that fails before it runs must not use the input up.
        if task.state() == pb::TaskState::TaskRunning && self.takes_input {
            match input.attempt {
                None => {
                    input.attempt = Some(task.attempt);
                    input.raw_mode = if self.has_terminal { tty::Raw::enter()? } else { None };
                    let chunks = stdin::chunks(self.has_terminal)?;
                    input.forwarder.spawn(stdin::forward(
                        self.client.clone(),
                        id,
                        task.attempt,
                        chunks,
                    ));
                }
                Some(first) if task.attempt > first && !input.has_warned => {
                    input.has_warned = true;
                    say("berth: standard input went to the first attempt; later ones get none");
                }
                Some(_) => {}
            }
        }
        if task.state() == due_state
            && !printers.live_attempts.contains_key(&task.index)
            && let Some(reader) = self.reader(id, task.attempt)
        {
            printers.start(reader);
        }
        Ok(())
    }

    fn is_last_wanted_attempt(&self, attempt: u32) -> bool {
        self.target.index.is_some() && self.only_attempt == Some(attempt)
    }

    /// `None` if that attempt's output is not wanted.
    fn reader(&self, task: TaskId, attempt: u32) -> Option<OutputReader> {
        let tail = self
            .tail
            .as_ref()
            .and_then(|(lines, latest)| Some((*lines, *latest.get(&task.index)?)));
        let is_wanted = self.only_attempt.is_none_or(|only| only == attempt)
            && tail.is_none_or(|(_, latest)| attempt >= latest);
        let tail_lines = tail.filter(|(_, latest)| attempt == *latest).map(|(lines, _)| lines);
        let range =
            OutputRange { tail_lines, follow: true, hold: self.hold, ..OutputRange::default() };
        is_wanted.then(|| {
            OutputReader::new(self.client.clone(), task, attempt, range).with_lines(self.lines)
        })
    }
}

/// The forwarding of standard input, which lasts until this is dropped.
#[derive(Default)]
struct Input {
    forwarder: JoinSet<()>,
    /// The attempt that gets the input.
    attempt: Option<u32>,
    has_warned: bool,
    raw_mode: Option<tty::Raw>,
}

/// Prints each task's output and changes of state, in the order in which they happened.
struct Printers {
    narration: Narration,
    running: JoinSet<Result<()>>,
    /// By task index: where to send the event that ends the attempt that is being printed.
    live_attempts: BTreeMap<u32, oneshot::Sender<pb::Event>>,
    /// By task index: a first-come, first-served lock that each printer holds while it prints.
    locks: BTreeMap<u32, Arc<Mutex<()>>>,
}

impl Printers {
    fn new(narration: Narration) -> Self {
        Self {
            narration,
            running: JoinSet::new(),
            live_attempts: BTreeMap::new(),
            locks: BTreeMap::new(),
        }
    }

    fn has_room(&self) -> bool {
        self.running.len() < self.live_attempts.len() + MAX_BACKLOG
    }

    fn start(&mut self, reader: OutputReader) {
        let (end_sender, end) = oneshot::channel();
        self.live_attempts.insert(reader.task.index, end_sender);
        let lock = self.locks.entry(reader.task.index).or_default().clone();
        self.running.spawn(print_attempt(reader, lock, end, self.narration));
    }

    fn on_task_event(&mut self, task: pb::TaskChange, event: &pb::Event) {
        let narration = self.narration;
        if task.attempt_ended
            && let Some(end_sender) = self.live_attempts.remove(&task.index)
        {
            end_sender.send(event.clone()).ok();
        } else if !self.live_attempts.contains_key(&task.index)
            && let Some(lock) = self.locks.get(&task.index).cloned()
        {
            // The output of the task's previous attempt may still be printing.
            let event = event.clone();
            self.running.spawn(async move {
                let _guard = lock.lock().await;
                narrate(&event, narration);
                Ok(())
            });
        } else {
            narrate(event, narration);
        }
    }
}

/// Whether `event` is the end of that job or task.
pub fn ends(event: &pb::Event, target: Target) -> bool {
    match (event.change, target.index) {
        (Some(Change::JobState(state)), _) => {
            JobState::from_wire(state).is_some_and(JobState::has_ended)
        }
        (Some(Change::Task(task)), Some(index)) => task.index == index && task.task_ended,
        _ => false,
    }
}

/// Prints an attempt's output, and only then how it ended, as a shell would.
async fn print_attempt(
    mut reader: OutputReader,
    lock: Arc<Mutex<()>>,
    mut end: oneshot::Receiver<pb::Event>,
    narration: Narration,
) -> Result<()> {
    let _guard = lock.lock().await;
    let task = reader.task;
    let mut copy = Box::pin(reader.copy());
    let (end, completeness) = tokio::select! {
        copied = &mut copy => {
            let completeness = copied?;
            (end.await?, completeness)
        }
        end = &mut end => {
            let end = end?;
            let is_gone = matches!(end.change, Some(Change::Task(task)) if task.state() == pb::TaskState::TaskGone);
            let timeout = if is_gone { GONE_OUTPUT_TIMEOUT } else { MAX_DURATION };
            let copied = tokio::time::timeout(timeout, copy).await;
            (end, copied.unwrap_or_else(|_| Ok(Err("its agent does not answer".to_owned())))?)
        }
    };
    if let Err(why) = completeness {
        say(format_args!("berth: output of task {task} is missing: {why}"));
    }
    narrate(&end, narration);
    Ok(())
}

fn narrate(event: &pb::Event, narration: Narration) {
    use pb::TaskState::*;
    let Some(Change::Task(task)) = event.change else { return };
    let is_error = (matches!(task.state(), TaskFailed | TaskGone)
        && event.reason() != pb::Reason::ExitCode)
        || (task.attempt_ended
            && matches!(event.reason(), pb::Reason::Preempted | pb::Reason::Requeued));
    let is_printed = match (narration, task.state()) {
        (Narration::None, _) => false,
        (Narration::Errors, _) => {
            is_error || (task.state() == TaskFinished && !event.message.is_empty())
        }
        (Narration::Progress { has_waited }, TaskStaging) => has_waited,
        (Narration::Progress { .. }, TaskKilling) => false,
        (Narration::Progress { .. }, _) => !event.message.is_empty(),
    };
    if is_printed {
        let attempt =
            if task.attempt > 1 { format!(", attempt {},", task.attempt) } else { String::new() };
        let json::Event { task, state, reason, message, .. } = event.into();
        let reason = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
        say(format_args!(
            "berth: task {}{attempt} {state}{reason}: {}",
            task.unwrap_or_default(),
            message.unwrap_or_default()
        ));
    }
}
