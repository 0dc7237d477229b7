//! Passes a job's output through as it comes, for `run` and `logs -f`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{Mutex, oneshot},
    task::JoinSet,
};

use super::{pulls::Pulls, reader::Reader, stdin};
use crate::{
    cli::{
        client::{Client, EventFeed},
        output::{json, print::say, tty},
    },
    model::{JobState, OutputRange, Target, TaskId, units::MAX_DURATION},
    rpc::{
        WireEnum,
        pb::{self, event::Change},
    },
};

/// How many ended attempts may still be printing before we stop taking on more.
const MAX_BACKLOG: usize = 64;
/// An attempt that is gone may have output on a host that never answers.
const GONE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Narration {
    None,
    /// Only what the task could not say itself, such as that it ran out of memory.
    Errors,
    Progress {
        has_waited: bool,
    },
}

pub struct Follower {
    pub client: Client,
    pub target: Target,
    pub only_attempt: Option<u32>,
    /// How many lines to begin with, for each task that has output already, in which attempt.
    pub tail: Option<(u64, BTreeMap<u32, u32>)>,
    pub hold: bool,
    pub narration: Narration,
    pub takes_input: bool,
    pub has_terminal: bool,
    pub shows_pulls: bool,
}

impl Follower {
    pub fn new(client: Client, target: Target) -> Self {
        let narration = Narration::None;
        Self {
            client,
            target,
            only_attempt: None,
            tail: None,
            hold: false,
            narration,
            takes_input: false,
            has_terminal: false,
            shows_pulls: false,
        }
    }

    /// Gives the event that ended the target, once all output has been written.
    pub async fn until_end(self) -> Result<pb::Event> {
        let mut events = EventFeed::of_job(self.client.clone(), self.target.job);
        events.is_quiet = self.narration == Narration::Errors;
        let (mut readers, mut input) = (JoinSet::new(), JoinSet::new());
        let mut running: BTreeMap<u32, oneshot::Sender<pb::Event>> = BTreeMap::new();
        // Keeps each task's attempts in order.
        let mut turns: BTreeMap<u32, Arc<Mutex<()>>> = BTreeMap::new();
        let (mut pulls, mut _raw) = (Pulls::new(self.client.clone(), self.target.job), None);
        let end = loop {
            let has_room = readers.len() < running.len() + MAX_BACKLOG;
            let event = tokio::select! {
                Some(done) = readers.join_next() => {
                    done??;
                    continue;
                }
                () = pulls.show(), if self.shows_pulls => continue,
                event = events.next_of_job(), if has_room => event?,
            };
            let task = match event.change {
                Some(Change::Task(task)) if self.target.includes(task.index) => task,
                Some(Change::JobState(_)) if ends(&event, self.target) => break event,
                _ => continue,
            };
            let id = TaskId { job: event.job, index: task.index };
            pulls.follow(task.index, task.state() == pb::TaskState::TaskStarting);
            // Until then, Ctrl-C is for us.
            if self.has_terminal && task.state() == pb::TaskState::TaskRunning && input.is_empty() {
                _raw = tty::Raw::enter()?;
                input.spawn(stdin::forward(self.client.clone(), id, stdin::chunks(true)?));
            }
            // A terminal's output has its own line ends, so it waits for ours to be raw.
            let first_read = match self.has_terminal {
                true => pb::TaskState::TaskRunning,
                false => pb::TaskState::TaskStarting,
            };
            if task.state() == first_read
                && !running.contains_key(&task.index)
                && let Some(reader) = self.reader(id, task.attempt)
            {
                let (ended, end) = oneshot::channel();
                running.insert(task.index, ended);
                let turn = turns.entry(task.index).or_default().clone();
                readers.spawn(read_attempt(reader, turn, end, self.narration));
                if self.takes_input && !self.has_terminal && task.attempt == 1 && input.is_empty() {
                    input.spawn(stdin::forward(self.client.clone(), id, stdin::chunks(false)?));
                } else if self.takes_input && task.attempt == 2 {
                    say("berth: standard input went to the first attempt; later ones get none");
                }
            }
            match task.attempt_ended.then(|| running.remove(&task.index)).flatten() {
                Some(ended) => drop(ended.send(event.clone())),
                None => match turns
                    .get(&task.index)
                    .cloned()
                    .filter(|_| !running.contains_key(&task.index))
                {
                    // After the last words of the attempt before.
                    Some(turn) => {
                        let (event, narration) = (event.clone(), self.narration);
                        readers.spawn(async move {
                            let _turn = turn.lock().await;
                            narrate(&event, narration);
                            Ok(())
                        });
                    }
                    None => narrate(&event, self.narration),
                },
            }
            if ends(&event, self.target) || (task.attempt_ended && self.is_only(task.attempt)) {
                break event;
            }
        };
        while let Some(done) = readers.join_next().await {
            done??;
        }
        Ok(end)
    }

    fn is_only(&self, attempt: u32) -> bool {
        self.target.index.is_some() && self.only_attempt == Some(attempt)
    }

    fn reader(&self, task: TaskId, attempt: u32) -> Option<Reader> {
        let tail = self
            .tail
            .as_ref()
            .and_then(|(lines, latest)| Some((*lines, *latest.get(&task.index)?)));
        let is_wanted = self.only_attempt.is_none_or(|only| only == attempt)
            && tail.is_none_or(|(_, latest)| attempt >= latest);
        let tail_lines = tail.filter(|(_, latest)| attempt == *latest).map(|(lines, _)| lines);
        let range =
            OutputRange { tail_lines, follow: true, hold: self.hold, ..OutputRange::default() };
        is_wanted.then(|| Reader { client: self.client.clone(), task, attempt, range })
    }
}

pub fn ends(event: &pb::Event, target: Target) -> bool {
    match (event.change, target.index) {
        (Some(Change::JobState(state)), _) => {
            JobState::from_wire(state).is_some_and(JobState::has_ended)
        }
        (Some(Change::Task(task)), Some(index)) => task.index == index && task.task_ended,
        _ => false,
    }
}

/// Tells how the attempt ended only after its output, as a shell would.
async fn read_attempt(
    reader: Reader,
    turn: Arc<Mutex<()>>,
    mut end: oneshot::Receiver<pb::Event>,
    narration: Narration,
) -> Result<()> {
    let _turn = turn.lock().await;
    let task = reader.task;
    let mut copy = Box::pin(reader.copy());
    let (end, is_whole) = tokio::select! {
        copied = &mut copy => {
            let is_whole = copied?;
            (end.await?, is_whole)
        }
        end = &mut end => {
            let end = end?;
            let is_gone = matches!(end.change, Some(Change::Task(task)) if task.state() == pb::TaskState::TaskGone);
            let patience = if is_gone { GONE_PATIENCE } else { MAX_DURATION };
            let copied = tokio::time::timeout(patience, copy).await;
            (end, copied.unwrap_or_else(|_| Ok(Err("its agent does not answer".to_owned())))?)
        }
    };
    if let Err(why) = is_whole {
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
        || (task.attempt_ended && event.reason() == pb::Reason::Preempted);
    let is_told = match (narration, task.state()) {
        (Narration::None, _) => false,
        (Narration::Errors, _) => {
            is_error || (task.state() == TaskFinished && !event.message.is_empty())
        }
        (Narration::Progress { has_waited }, TaskStaging) => has_waited,
        (Narration::Progress { .. }, TaskKilling) => false,
        (Narration::Progress { .. }, _) => !event.message.is_empty(),
    };
    if is_told {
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
