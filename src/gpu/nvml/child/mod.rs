//! The process that holds NVML. Each GPU has a thread, so that one that hangs stalls no other.

use std::{
    error::Error,
    io::{self, Write},
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use nvml_wrapper::{Nvml, bitmasks::event::EventTypes, error::NvmlError};

use super::{
    Errand, Failure, Reading, Readings, Report, Trouble, Xid,
    listing::{self, Handles},
    monitor::{FIRST_PAUSE, LONGEST_PAUSE},
};
use crate::{gpu::nodes, sys};

/// Ends when its input does, whatever its other threads are stuck in.
pub fn serve(errand: &str) -> io::Result<()> {
    let (errand, (ask, requests)) = (serde_json::from_str(errand)?, mpsc::channel());
    thread::spawn(move || {
        work(&errand, &requests).unwrap_or_else(|failure| say(&Report::Failed(failure)))
    });
    io::stdin().lines().try_for_each(|line| line.map(|_| _ = ask.send(())))
}

/// If the agent has gone, our input ends too.
fn say(report: &Report) {
    if let Ok(line) = serde_json::to_string(report) {
        writeln!(io::stdout(), "{line}").ok();
    }
}

fn work(errand: &Errand, requests: &Receiver<()>) -> Result<(), Failure> {
    let nvml =
        Nvml::builder().lib_path(errand.library.as_os_str()).init().map_err(
            |error| match error {
                NvmlError::LibloadingError(_) | NvmlError::FailedToLoadSymbol(_) => {
                    Failure::Library(error.source().unwrap_or(&error).to_string())
                }
                _ => Failure::Driver(error.to_string()),
            },
        )?;
    let nvml: &'static Nvml = Box::leak(Box::new(nvml));
    let (listing, gpus) =
        listing::list(nvml, &errand.skipped, |index| say(&Report::Asking(index)))?;
    nodes::make_missing(&errand.roots, &listing.found);
    listen_for_xids(nvml, &gpus);
    let failed: Vec<u32> = listing.problems.iter().filter_map(Failure::index).collect();
    say(&Report::Listed(listing));
    failed.into_iter().for_each(|index| _ = thread::spawn(move || ask_until_mended(nvml, index)));
    let mut readers: Vec<Reader> = gpus.into_iter().map(Reader::start).collect();
    for () in requests {
        let deadline = Instant::now() + errand.patience;
        readers.iter_mut().for_each(|reader| reader.ask(deadline));
        say(&Report::Surveyed(readers.iter_mut().flat_map(Reader::answer).collect()));
    }
    Ok(())
}

fn ask_until_mended(nvml: &Nvml, index: u32) {
    let mut pause = FIRST_PAUSE;
    loop {
        thread::sleep(pause);
        if listing::describe(nvml, index).is_ok() {
            return say(&Report::Mended);
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

struct Reader {
    units: Vec<String>,
    requests: Sender<()>,
    answers: Receiver<Readings>,
    /// Of the request that it has yet to answer.
    deadline: Option<Instant>,
}

impl Reader {
    fn start(gpu: Handles<'static>) -> Self {
        let ((requests, asked), (answer, answers)) = (mpsc::channel(), mpsc::channel());
        let units = gpu.units().into_iter().map(|(uuid, _)| uuid.clone()).collect();
        thread::spawn(move || asked.iter().try_for_each(|()| answer.send(gpu.read())));
        Self { units, requests, answers, deadline: None }
    }

    fn ask(&mut self, deadline: Instant) {
        // A late answer is out of date.
        self.deadline.take_if(|_| self.answers.try_recv().is_ok());
        if self.deadline.is_none() {
            self.requests.send(()).ok();
            self.deadline = Some(deadline);
        }
    }

    /// One that was late before is not waited for again.
    fn answer(&mut self) -> Readings {
        let left = self
            .deadline
            .map_or(Duration::ZERO, |due| due.saturating_duration_since(Instant::now()));
        let silent = |uuid: &String| {
            (uuid.clone(), Reading { trouble: Some(Trouble::Silent), ..Reading::default() })
        };
        let answer = self.answers.recv_timeout(left).inspect(|_| self.deadline = None);
        answer.unwrap_or_else(|_| self.units.iter().map(silent).collect())
    }
}

/// One set for each GPU: a failed registration frees the whole set, and a lost GPU can fail its waits.
fn listen_for_xids(nvml: &'static Nvml, gpus: &[Handles<'static>]) {
    for Handles { uuid, index, .. } in gpus {
        let register = || {
            let (device, set) = (nvml.device_by_index(*index).ok()?, nvml.create_event_set().ok()?);
            Some((device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok()?, device))
        };
        // A card without events is still polled.
        let (Some((events, device)), gpu) = (register(), uuid.clone()) else { continue };
        thread::spawn(move || {
            loop {
                match sys::wait_for_xid(device.nvml(), &events) {
                    Ok((number, gpu_instance)) => {
                        say(&Report::Xid(Xid { gpu: gpu.clone(), number, gpu_instance }))
                    }
                    Err(NvmlError::Timeout) => {}
                    Err(_) => thread::sleep(Duration::from_secs(1)),
                }
            }
        });
    }
}
