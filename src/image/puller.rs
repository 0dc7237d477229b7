//! The process that pulls one image for one user.
//!
//! It reads an [`ImagePull`] and the mirror to use from standard input, writes lines of [`News`], and
//! keeps the image's layers until its input is closed. Then it exits, finished or not.

use std::{
    convert::Infallible,
    fs::File,
    io,
    path::PathBuf,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};

use super::{
    Config, Mirror, Root, about,
    cache::{Layer, Record},
    digest_of,
    download::download,
    layout,
    manifest::{self, Blob, Manifest},
    overlay,
    progress::Progress,
    pull::{ImagePull, News},
    registry::Registry,
    resolution::{Resolution, resolve_once},
    retry::Retry,
    source::Source,
    too_large,
    unpack::Unpacker,
};
use crate::{
    model::{Digest, ImageSource, User},
    os,
};

const DOWNLOADS_AT_ONCE: usize = 3;
const TELL_EVERY: Duration = Duration::from_millis(500);

pub fn serve() -> io::Result<()> {
    let (errand, mirror): (ImagePull, Option<Mirror>) =
        serde_json::from_str(&io::stdin().lines().next().transpose()?.unwrap_or_default())?;
    os::allow_many_open_files()?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            io::copy(&mut io::stdin(), &mut io::sink()).ok();
            std::process::exit(0)
        });
        let Err(error) = pull(&errand, mirror.as_ref());
        fail(error)
    })
}

/// Waits for none of the other downloads.
fn fail(error: io::Error) -> ! {
    News::Failed(error.to_string().chars().take(2000).collect()).send();
    std::process::exit(1)
}

fn pull(errand: &ImagePull, mirror: Option<&Mirror>) -> io::Result<Infallible> {
    let ImagePull { config, image, user, job_key } = errand;
    config.cache.prepare()?;
    let progress = Progress::default();
    let deadline = Instant::now() + config.pull_timeout;
    let mut retry = Retry { progress: &progress, deadline, has_fallback: false };
    let source: Box<dyn Source> = match &image.source {
        ImageSource::Layout { dir, tag } => layout::open(dir, tag.as_deref(), user, config)?,
        ImageSource::Registry { host, repository, version } => {
            progress.set_stage("asking the registry for its image");
            retry.has_fallback = mirror.is_some() && config.policy.allows_registry(host);
            let login = image.login.as_ref();
            Box::new(Registry::new(host, repository, version, login, mirror, &config.policy))
        }
    };
    let resolve = || manifest::resolve(&*source, &retry);
    let Resolution { manifest, shared_since } = match job_key.as_ref().zip(source.name()) {
        Some((job, name)) => {
            let key = format!("{job} {} {} {name}", user.uid, image.source);
            resolve_once(&config.cache, &key, resolve)?
        }
        None => Resolution { manifest: resolve()?, shared_since: None },
    };
    let Manifest { digest, layers: blobs, defaults } = manifest;
    let chain = |below: &mut String, blob: &Blob| {
        let id = digest_of(format!("{below} {}", blob.digest));
        *below = id.to_string();
        Some(id)
    };
    let ids: Vec<Digest> = blobs.iter().scan(String::new(), chain).collect();
    let layers: Vec<Layer> =
        ids.iter().map(|id| config.cache.hold(id)).collect::<Result<_, _>>()?;
    let pull = Pull {
        errand,
        source: &*source,
        retry: &retry,
        blobs: &blobs,
        layers: &layers,
        reader: format!("uid {}", user.uid),
    };
    pull.fetch(pull.find_needs()?)?;

    let user = User { groups: Vec::new(), ..user.clone() };
    let record = Record { source: image.source.clone(), user, digest, layers: ids, defaults };
    // A later job may have pulled the tag again, and an old answer must not undo that.
    let uid = record.user.uid;
    if !shared_since.is_some_and(|at| config.cache.has_record_since(&image.source, uid, at)) {
        config.cache.remember(&record)?;
    }
    News::Ready(Box::new(record)).send();
    loop {
        thread::park();
    }
}

struct Pull<'a> {
    errand: &'a ImagePull,
    source: &'a dyn Source,
    retry: &'a Retry<'a>,
    blobs: &'a [Blob],
    layers: &'a [Layer],
    reader: String,
}

/// A layer whose blob must be fetched: to unpack it, or to show that this user can get it.
struct Need {
    index: usize,
    /// Held if it was missing.
    turn: Option<File>,
}

impl Pull<'_> {
    /// Turns are taken from the base up, so two pulls never wait for each other.
    fn find_needs(&self) -> io::Result<Vec<Need>> {
        let mut needs = Vec::new();
        for (index, (layer, blob)) in self.layers.iter().zip(self.blobs).enumerate() {
            if layer.bytes().is_none() {
                let turn =
                    layer.turn_to_fetch(&self.source.name().unwrap_or(self.reader.clone()))?;
                if turn.try_lock().is_err() {
                    self.retry
                        .progress
                        .set_stage("waiting for another task's pull of the same layers");
                    turn.lock()?;
                }
                if layer.bytes().is_none() {
                    needs.push(Need { index, turn: Some(turn) });
                    continue;
                }
            }
            let is_vouched_for = || {
                self.source.name().is_some_and(|name| layer.has_reader(&name))
                    && self.retry.run(|_| self.source.check_access(&blob.digest)).is_ok()
            };
            if !layer.has_reader(&self.reader) {
                match is_vouched_for() {
                    true => layer.add_reader(&self.reader)?,
                    false => needs.push(Need { index, turn: None }),
                }
            }
        }
        Ok(needs)
    }

    /// Downloads side by side, and unpacks in order, each as soon as it has been checked.
    fn fetch(&self, needs: Vec<Need>) -> io::Result<()> {
        let Config { cache, max_image_bytes, .. } = &self.errand.config;
        let total =
            needs.iter().fold(0u64, |sum, need| sum.saturating_add(self.blobs[need.index].size));
        if needs.is_empty() {
            return Ok(());
        } else if total > *max_image_bytes {
            return Err(too_large(*max_image_bytes));
        }
        cache.tidy()?;
        let (senders, arrivals): (Vec<_>, Vec<_>) = needs.iter().map(|_| mpsc::channel()).unzip();
        let queue: Vec<_> = needs.iter().map(|need| &self.blobs[need.index]).zip(senders).collect();
        let queue = Mutex::new(queue.into_iter());
        let received = &AtomicU64::new(0);
        let done = &AtomicUsize::new(0);
        let count = needs.len();
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let (is_at_work, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            for _ in 0..DOWNLOADS_AT_ONCE {
                scope.spawn(|| {
                    while let Some((blob, arrival)) = next() {
                        let file = download(self.source, blob, cache, self.retry, received);
                        arrival.send(file.unwrap_or_else(|error| fail(error))).ok();
                    }
                });
            }
            scope.spawn(move || {
                loop {
                    self.retry.progress.set_stage(format!(
                        "pulling its image: {} of {} MiB fetched, {} of {count} layers unpacked",
                        received.load(Relaxed).div_ceil(1 << 20),
                        total.div_ceil(1 << 20),
                        done.load(Relaxed)
                    ));
                    if ended.recv_timeout(TELL_EVERY) != Err(mpsc::RecvTimeoutError::Timeout) {
                        break;
                    }
                }
            });
            for (need, arrival) in needs.into_iter().zip(arrivals) {
                let settled = arrival
                    .recv()
                    .map_err(io::Error::other)
                    .and_then(|blob| self.settle(need, blob));
                settled.unwrap_or_else(|error| fail(error));
                done.fetch_add(1, Relaxed);
            }
            drop(is_at_work);
        });
        Ok(())
    }

    fn settle(&self, Need { index, turn }: Need, blob: File) -> io::Result<()> {
        let mut readers = self.source.name().into_iter().chain([self.reader.clone()]);
        readers.try_for_each(|reader| self.layers[index].add_reader(&reader))?;
        let Some(_fetching) = turn else { return Ok(()) };
        let _unpacking = self.layers[index].wait_for_turn_to_unpack()?;
        match self.layers[index].bytes() {
            None => self.unpack(index, blob).map_err(about(format!("layer {}", index + 1))),
            // Another source was quicker.
            Some(_) => Ok(()),
        }
    }

    fn unpack(&self, index: usize, blob: File) -> io::Result<()> {
        let Config { cache, max_image_bytes, .. } = &self.errand.config;
        let (below, scratch) = (&self.layers[..index], cache.scratch()?);
        let merged = overlay::mount(
            &below.iter().map(Layer::files).collect::<Vec<PathBuf>>(),
            &scratch.path,
        )?;
        let (room, mut bytes) =
            (max_image_bytes.saturating_sub(below.iter().filter_map(Layer::bytes).sum()), 0u64);
        let charge = &mut |more: u64| {
            bytes = bytes.saturating_add(more);
            if bytes > room { Err(too_large(*max_image_bytes)) } else { cache.ensure_room(more) }
        };
        Unpacker {
            tree: Root::at(&merged)?,
            own: Root::at(&scratch.path.join(overlay::UPPER))?,
            charge,
        }
        .apply(blob)?;
        unmount(&merged, UnmountFlags::DETACH)?;
        self.layers[index].fill(cache, &scratch, bytes)
    }
}
