//! Lists and prunes the image cache, and collects its garbage, on blocking threads.
//! Executors and `image_fetches` fill that cache.

use std::{
    io,
    sync::{Arc, LazyLock},
    time::{Duration, UNIX_EPOCH},
};

use tokio::{
    sync::{Notify, mpsc::UnboundedSender},
    task::spawn_blocking,
    time::{Instant, MissedTickBehavior, interval_at},
};

use super::{blocking_pool::BlockingPool, event::Event};
use crate::{
    image::{Cache, Listed},
    model::CachedImage,
    rpc::pb,
};

const GARBAGE_COLLECTION_INTERVAL: Duration = Duration::from_secs(60);
/// The most images that a listing has, so that it fits in one message.
const MAX_LISTED: usize = 500;

#[derive(Clone)]
pub struct ImageCache {
    cache: Cache,
    has_changed: Arc<Notify>,
}

impl ImageCache {
    pub fn new(cache: Cache) -> Self {
        Self { cache, has_changed: Arc::default() }
    }

    /// Has `maintain` list it at once.
    pub fn on_changed(&self) {
        self.has_changed.notify_one();
    }

    /// Keeps the cache within its size, removes what a killed executor has left in it, and tells the
    /// event loop what it has.
    pub async fn maintain(self, events: UnboundedSender<Event>) {
        let mut minutes =
            interval_at(Instant::now() + GARBAGE_COLLECTION_INTERVAL, GARBAGE_COLLECTION_INTERVAL);
        minutes.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut is_due = true;
        loop {
            let (cache, events) = (self.cache.clone(), events.clone());
            let round = move || {
                let collected = if is_due { cache.collect_garbage() } else { Ok(()) };
                events.send(Event::ImageCacheListed(cached_images(&cache)?)).ok();
                collected.and_then(|()| if is_due { cache.sync() } else { Ok(()) })
            };
            if let Ok(Err(error)) = spawn_blocking(round).await {
                tracing::warn!("cannot tidy the cache of images: {error}");
            }
            is_due = tokio::select! {
                _ = minutes.tick() => true,
                () = self.has_changed.notified() => false,
            };
        }
    }

    /// Lists the cache, most recently used first. With `prunes`, first removes what no task is using.
    pub async fn describe(&self, prunes: bool) -> pb::ImageCache {
        static POOL: LazyLock<BlockingPool> = LazyLock::new(|| BlockingPool::new(4));
        let cache = self.cache.clone();
        let described = POOL.run(move || prune_and_list(&cache, prunes)).await;
        if prunes {
            self.on_changed();
        }
        described.unwrap_or_else(|error| pb::ImageCache {
            error: error.to_string(),
            ..Default::default()
        })
    }
}

fn most_recently_used(cache: &Cache) -> io::Result<Vec<Listed>> {
    let mut listed = cache.list()?;
    listed.sort_by_key(|image| std::cmp::Reverse(image.used));
    listed.truncate(MAX_LISTED);
    Ok(listed)
}

fn cached_images(cache: &Cache) -> io::Result<Vec<CachedImage>> {
    let records = most_recently_used(cache)?.into_iter().map(|image| image.record);
    let mut images: Vec<CachedImage> = records
        .map(|record| CachedImage { reference: record.source.to_string(), uid: record.user.uid })
        .collect();
    images.sort();
    Ok(images)
}

fn prune_and_list(cache: &Cache, prunes: bool) -> io::Result<pb::ImageCache> {
    let mut freed_bytes = 0;
    if prunes {
        freed_bytes = cache.evict_to(0)?;
        cache.delete_garbage()?;
    }
    let images = most_recently_used(cache)?.into_iter().map(|image| pb::CachedImage {
        reference: image.record.source.to_string(),
        digest: image.record.digest.to_string(),
        user: Some(image.record.user.into()),
        bytes: image.bytes,
        used_ms: image.used.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64,
        in_use: image.is_in_use,
    });
    Ok(pb::ImageCache {
        images: images.collect(),
        bytes: cache.bytes()?,
        freed_bytes,
        ..Default::default()
    })
}
