//! The hidden `berth puller` subcommand, which pulls one image for one user.
//!
//! It reads an [`ImagePull`] and the mirror to use from standard input, and writes a
//! [`PullerEvent`] on each line of its output. It keeps the image's layers pinned until its input
//! closes, and then exits, whether it has finished or not.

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
    Config, Mirror, Rootfs,
    cache::{Layer, Record},
    digest::sha256,
    download::download,
    error::{too_large, with_context},
    layout,
    manifest::{self, Blob, Manifest},
    overlay,
    progress::Progress,
    pull::ImagePull,
    puller_event::PullerEvent,
    registry::Registry,
    resolution::{Resolution, resolve_once},
    retry::Retry,
    source::Source,
    unpack::Unpacker,
};
use crate::{
    model::{Digest, ImageSource, User},
    os,
};

const PARALLEL_DOWNLOADS: usize = 3;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

pub fn serve() -> io::Result<()> {
    let line = io::stdin().lines().next().transpose()?.unwrap_or_default();
    let (request, mirror): (ImagePull, Option<Mirror>) = serde_json::from_str(&line)?;
    os::descriptors::raise_limit()?;
    // Unpacking mounts overlays. In a namespace of our own, they vanish when we exit.
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            io::copy(&mut io::stdin(), &mut io::sink()).ok();
            std::process::exit(0)
        });
        let Err(error) = pull(&request, mirror.as_ref());
        fail(error)
    })
}

/// Reports the error and exits at once, without waiting for other downloads.
fn fail(error: io::Error) -> ! {
    PullerEvent::Failed(error.to_string().chars().take(2000).collect()).send();
    std::process::exit(1)
}

/// Returns only on an error. After a success it waits, with the layers pinned, for the process to
/// exit.
fn pull(request: &ImagePull, mirror: Option<&Mirror>) -> io::Result<Infallible> {
    let ImagePull { config, image, user, job_key, .. } = request;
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
    let ids = layer_ids(&blobs);
    let layers: Vec<Layer> =
        ids.iter().map(|id| config.cache.pin_layer(id)).collect::<Result<_, _>>()?;
    let pull = Pull {
        request,
        source: &*source,
        retry: &retry,
        blobs: &blobs,
        layers: &layers,
        reader: format!("uid {}", user.uid),
    };
    pull.fetch(pull.plan_downloads()?)?;

    let user = User { groups: Vec::new(), ..user.clone() };
    let record = Record { source: image.source.clone(), user, digest, layers: ids, defaults };
    // If we used an earlier task's resolution, a later job may have pulled the tag since. Keep its
    // newer record.
    let uid = record.user.uid;
    if !shared_since.is_some_and(|at| config.cache.has_record_since(&image.source, uid, at)) {
        config.cache.save_record(&record)?;
    }
    PullerEvent::Ready(Box::new(record)).send();
    loop {
        thread::park();
    }
}

/// The cache's ID for each layer: a hash of its digest and of the ID of the layer below.
fn layer_ids(blobs: &[Blob]) -> Vec<Digest> {
    let mut ids: Vec<Digest> = Vec::new();
    for blob in blobs {
        let below = ids.last().map(Digest::to_string).unwrap_or_default();
        ids.push(sha256(format!("{below} {}", blob.digest)));
    }
    ids
}

struct Pull<'a> {
    request: &'a ImagePull,
    source: &'a dyn Source,
    retry: &'a Retry<'a>,
    blobs: &'a [Blob],
    layers: &'a [Layer],
    /// The name under which the cache records that this user may use a layer.
    reader: String,
}

/// A blob that must be downloaded: either to unpack it, or to prove that this user has access to a
/// layer that is already cached.
struct Download {
    index: usize,
    /// The layer's download lock. `None` if the layer is cached, and need not be unpacked.
    lock: Option<File>,
}

impl Pull<'_> {
    /// Locks are taken from the base layer up, so two pulls cannot deadlock.
    fn plan_downloads(&self) -> io::Result<Vec<Download>> {
        let mut downloads = Vec::new();
        for (index, (layer, blob)) in self.layers.iter().zip(self.blobs).enumerate() {
            if layer.bytes().is_none() {
                let lock = self.lock_for_download(layer)?;
                // The pull that had the lock before may have completed the layer.
                if layer.bytes().is_none() {
                    downloads.push(Download { index, lock: Some(lock) });
                    continue;
                }
            }
            if layer.has_reader(&self.reader) {
                continue;
            }
            if self.source_confirms_access(layer, blob) {
                layer.add_reader(&self.reader)?;
            } else {
                downloads.push(Download { index, lock: None });
            }
        }
        Ok(downloads)
    }

    fn lock_for_download(&self, layer: &Layer) -> io::Result<File> {
        let lock = layer.open_download_lock(&self.source.name().unwrap_or(self.reader.clone()))?;
        if lock.try_lock().is_err() {
            self.retry.progress.set_stage("waiting for another task's pull of the same layers");
            lock.lock()?;
        }
        Ok(lock)
    }

    /// Whether the source says that this user may read the blob. Only a source that has itself sent
    /// the blob is believed: a user's own registry could claim to have any digest.
    fn source_confirms_access(&self, layer: &Layer, blob: &Blob) -> bool {
        self.source.name().is_some_and(|name| layer.has_reader(&name))
            && self.retry.run(|_| self.source.check_access(&blob.digest)).is_ok()
    }

    /// Downloads several blobs in parallel. Unpacks them in order, each as soon as it is verified.
    fn fetch(&self, downloads: Vec<Download>) -> io::Result<()> {
        if downloads.is_empty() {
            return Ok(());
        }
        let Config { cache, max_image_bytes, .. } = &self.request.config;
        let blobs: Vec<&Blob> =
            downloads.iter().map(|download| &self.blobs[download.index]).collect();
        let total_bytes = blobs.iter().map(|blob| blob.size).fold(0, u64::saturating_add);
        if total_bytes > *max_image_bytes {
            return Err(too_large(*max_image_bytes));
        }
        cache.collect_garbage()?;

        // Each blob has a channel, on which a download thread hands over its file.
        let (senders, receivers): (Vec<_>, Vec<_>) = blobs.iter().map(|_| mpsc::channel()).unzip();
        let queue = Mutex::new(blobs.into_iter().zip(senders));
        let next_in_queue = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let received_bytes = &AtomicU64::new(0);
        let unpacked = &AtomicUsize::new(0);
        let count = downloads.len();
        // Dropping the sender stops the thread that reports progress.
        let (stop_progress, stopped) = mpsc::channel::<()>();
        thread::scope(|scope| {
            for _ in 0..PARALLEL_DOWNLOADS {
                scope.spawn(|| {
                    while let Some((blob, sender)) = next_in_queue() {
                        let file = download(self.source, blob, cache, self.retry, received_bytes);
                        sender.send(file.unwrap_or_else(|error| fail(error))).ok();
                    }
                });
            }
            scope.spawn(move || {
                loop {
                    self.retry.progress.set_stage(format!(
                        "pulling its image: {} of {} MiB fetched, {} of {count} layers unpacked",
                        received_bytes.load(Relaxed).div_ceil(1 << 20),
                        total_bytes.div_ceil(1 << 20),
                        unpacked.load(Relaxed)
                    ));
                    let fraction = received_bytes.load(Relaxed) as f64 / total_bytes.max(1) as f64;
                    PullerEvent::Fraction(fraction).send();
                    if stopped.recv_timeout(PROGRESS_INTERVAL)
                        != Err(mpsc::RecvTimeoutError::Timeout)
                    {
                        break;
                    }
                }
            });
            for (download, receiver) in downloads.into_iter().zip(receivers) {
                let file = receiver.recv().unwrap_or_else(|error| fail(io::Error::other(error)));
                if let Err(error) = self.on_downloaded(download, file) {
                    fail(error);
                }
                unpacked.fetch_add(1, Relaxed);
            }
            drop(stop_progress);
        });
        Ok(())
    }

    /// Records that the source and the user have the blob, and unpacks it if the layer is missing.
    fn on_downloaded(&self, Download { index, lock }: Download, blob: File) -> io::Result<()> {
        let layer = &self.layers[index];
        if let Some(source) = self.source.name() {
            layer.add_reader(&source)?;
        }
        layer.add_reader(&self.reader)?;
        let Some(_download_lock) = lock else { return Ok(()) };
        let _unpack_lock = layer.lock_for_unpacking()?;
        if layer.bytes().is_some() {
            // A pull from another source has completed it meanwhile.
            return Ok(());
        }
        self.unpack(index, blob).map_err(with_context(format!("layer {}", index + 1)))
    }

    /// Unpacks onto an overlay of the layers below, whose upper directory then becomes the new
    /// layer.
    fn unpack(&self, index: usize, blob: File) -> io::Result<()> {
        let Config { cache, max_image_bytes, .. } = &self.request.config;
        let below = &self.layers[..index];
        let scratch = cache.scratch()?;
        let lower_dirs: Vec<PathBuf> = below.iter().map(Layer::files).collect();
        let merged = overlay::mount(&lower_dirs, &scratch.path)?;
        let bytes_below: u64 = below.iter().filter_map(Layer::bytes).sum();
        let max_bytes = max_image_bytes.saturating_sub(bytes_below);
        let mut bytes = 0u64;
        let reserve = &mut |more: u64| {
            bytes = bytes.saturating_add(more);
            if bytes > max_bytes {
                Err(too_large(*max_image_bytes))
            } else {
                cache.ensure_room(more)
            }
        };
        let mut unpacker = Unpacker {
            merged: Rootfs::at(&merged)?,
            upper: Rootfs::at(&scratch.path.join(overlay::UPPER))?,
            reserve,
        };
        unpacker.apply(blob)?;
        drop(unpacker);
        unmount(&merged, UnmountFlags::DETACH)?;
        self.layers[index].commit(cache, &scratch, bytes)
    }
}
