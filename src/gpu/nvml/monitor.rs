//! Keeps the NVML child running, and starts it again when it fails or must let go of a GPU.

use std::{collections::BTreeSet, io, process::Stdio, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};

use super::{DEFAULT_LIBRARY, Errand, Failure, Listing, Readings, Report, Trouble, Xid};
use crate::{gpu::Config, os};

const SURVEY_PATIENCE: Duration = Duration::from_secs(2);
/// Before the next try. It doubles.
pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(250);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A child that is stuck in the kernel outlives SIGKILL. Past so many, no more are started.
const MOST_STUCK: usize = 8;

pub enum News {
    Listed(Listing),
    Down(Failure),
    Surveyed(Readings),
    Xid(Xid),
}

#[derive(Clone, Default, PartialEq)]
struct Wishes {
    is_paused: bool,
    skipped: BTreeSet<u32>,
    restarts: u64,
}

/// The child ends when this is dropped.
pub struct Monitor {
    wishes: watch::Sender<Wishes>,
    surveys: watch::Sender<()>,
    _task: JoinSet<Option<()>>,
}

impl Monitor {
    pub fn start(config: &Config) -> (Self, mpsc::UnboundedReceiver<News>) {
        let (wishes, surveys) = (watch::Sender::default(), watch::Sender::default());
        let (news, receiver) = mpsc::unbounded_channel();
        let keeper = Keeper {
            config: config.clone(),
            wishes: wishes.subscribe(),
            surveys: surveys.subscribe(),
            news,
            silent: BTreeSet::new(),
        };
        (Self { wishes, surveys, _task: JoinSet::from_iter([keeper.run()]) }, receiver)
    }

    /// It is answered by `Surveyed` or `Down`, unless the monitor is paused.
    pub fn survey(&self) {
        self.surveys.send_replace(());
    }

    /// While paused, no process has the driver open. Going on lists the GPUs anew.
    pub fn set_paused(&self, is_paused: bool) {
        self.wishes.send_if_modified(|wishes| {
            std::mem::replace(&mut wishes.is_paused, is_paused) != is_paused
        });
    }

    pub fn let_go_of(&self, indexes: BTreeSet<u32>) {
        self.wishes.send_if_modified(|wishes| {
            std::mem::replace(&mut wishes.skipped, indexes) != wishes.skipped
        });
    }

    pub fn list_anew(&self) {
        self.wishes.send_modify(|wishes| wishes.restarts += 1);
    }
}

struct Keeper {
    config: Config,
    wishes: watch::Receiver<Wishes>,
    surveys: watch::Receiver<()>,
    news: mpsc::UnboundedSender<News>,
    /// GPUs that hung the listing. They are tried again when the wishes change.
    silent: BTreeSet<u32>,
}

impl Keeper {
    async fn run(mut self) -> Option<()> {
        let (mut pause, mut stuck) = (FIRST_PAUSE, Vec::<Child>::new());
        loop {
            let skipped =
                self.wishes.wait_for(|wishes| !wishes.is_paused).await.ok()?.skipped.clone();
            stuck.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
            let began = Instant::now();
            let ended = match self.spawn(&skipped | &self.silent, stuck.len()) {
                Ok(mut child) => {
                    let ended = self.attend(&mut child).await;
                    if timeout(SURVEY_PATIENCE, child.kill()).await.is_err() {
                        stuck.push(child);
                    }
                    ended
                }
                Err(error) => {
                    Err(Failure::Driver(format!("cannot start the process that asks it: {error}")))
                }
            };
            if let Err(failure) = ended {
                self.news.send(News::Down(failure)).ok()?;
                pause = if began.elapsed() > LONGEST_PAUSE {
                    FIRST_PAUSE
                } else {
                    LONGEST_PAUSE.min(pause * 2)
                };
                timeout(pause, self.wishes.changed()).await.ok();
            }
        }
    }

    fn spawn(&self, skipped: BTreeSet<u32>, stuck: usize) -> io::Result<Child> {
        if stuck >= MOST_STUCK {
            return Err(io::Error::other("the last ones are stuck in the driver"));
        }
        let errand = Errand {
            library: self.config.nvml_lib.clone().unwrap_or_else(|| DEFAULT_LIBRARY.into()),
            roots: self.config.roots.clone(),
            skipped,
            patience: SURVEY_PATIENCE.min(self.config.nvml_timeout / 2),
        };
        let mut command = Command::from(os::own_program("nvml"));
        command.args(["--", &serde_json::to_string(&errand)?]).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()
    }

    /// `Ok` if the next child should be started at once.
    async fn attend(&mut self, child: &mut Child) -> Result<(), Failure> {
        let died = || Failure::Driver("the process that asked it has died".into());
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).ok_or_else(died)?;
        let (mut lines, patience) = (BufReader::new(output).split(b'\n'), self.config.nvml_timeout);
        let silence = || Failure::Driver(format!("it has not answered for {patience:?}"));
        let (mut asking, mut is_owed, mut last_heard) = (None, true, Instant::now());
        let mut all_silent_since = None;
        self.surveys.mark_changed();
        loop {
            let line = tokio::select! {
                biased;
                _ = self.wishes.changed() => {
                    self.silent.clear();
                    return Ok(());
                }
                line = lines.next_segment() => line.ok().flatten().ok_or_else(died)?,
                Ok(()) = self.surveys.changed(), if !is_owed => {
                    input.write_all(b"\n").await.map_err(|_| died())?;
                    (is_owed, last_heard) = (true, Instant::now());
                    continue;
                }
                () = sleep_until(last_heard + patience), if is_owed => {
                    return asking.map(|index| _ = self.silent.insert(index)).ok_or_else(silence);
                }
            };
            let news = match serde_json::from_slice(&line) {
                Ok(Report::Failed(failure)) => return Err(failure),
                Ok(Report::Mended) => return Ok(()),
                Ok(Report::Xid(xid)) => News::Xid(xid),
                Ok(Report::Listed(mut listing)) => {
                    let cause = "NVML hangs on it";
                    listing.problems.extend(self.silent.iter().map(|&index| Failure::Gpu {
                        index,
                        cause: cause.into(),
                        is_lost: false,
                    }));
                    is_owed = false;
                    News::Listed(listing)
                }
                Ok(Report::Surveyed(readings)) => {
                    let troubles = || readings.values().map(|reading| &reading.trouble);
                    if let Some(Some(Trouble::Driver(cause))) =
                        troubles().find(|t| matches!(t, Some(Trouble::Driver(_))))
                    {
                        return Err(Failure::Driver(cause.clone()));
                    }
                    let are_all_silent = !readings.is_empty()
                        && troubles().all(|t| matches!(t, Some(Trouble::Silent)));
                    all_silent_since =
                        all_silent_since.or(Some(Instant::now())).filter(|_| are_all_silent);
                    if all_silent_since.is_some_and(|since| since.elapsed() > patience) {
                        return Err(silence());
                    }
                    is_owed = false;
                    News::Surveyed(readings)
                }
                Ok(Report::Asking(index)) => {
                    (asking, last_heard) = (index, Instant::now());
                    continue;
                }
                // The library may print too.
                Err(_) => continue,
            };
            self.news.send(news).ok();
        }
    }
}
