//! Lists and prunes the image cache, and collects its garbage, on blocking threads.
//! Executors fill that cache.

use std::{
    io,
    sync::LazyLock,
    time::{Duration, UNIX_EPOCH},
};

use tokio::task::spawn_blocking;

use super::blocking_pool::BlockingPool;
use crate::{image::Cache, rpc::pb};

const GARBAGE_COLLECTION_INTERVAL: Duration = Duration::from_secs(60);
/// The most images that a listing has, so that it fits in one message.
const MAX_LISTED: usize = 500;

/// Keeps the cache within its size, and removes what a killed executor has left in it.
pub async fn collect_garbage_periodically(cache: Cache) {
    loop {
        let cache = cache.clone();
        if let Ok(Err(error)) =
            spawn_blocking(move || cache.collect_garbage().and_then(|()| cache.sync())).await
        {
            tracing::warn!("cannot tidy the cache of images: {error}");
        }
        tokio::time::sleep(GARBAGE_COLLECTION_INTERVAL).await;
    }
}

/// Lists the cache, most recently used first. With `prunes`, first removes what no task is using.
pub async fn describe(cache: Cache, prunes: bool) -> pb::ImageCache {
    static POOL: LazyLock<BlockingPool> = LazyLock::new(|| BlockingPool::new(4));
    let described = POOL.run(move || prune_and_list(&cache, prunes)).await;
    described
        .unwrap_or_else(|error| pb::ImageCache { error: error.to_string(), ..Default::default() })
}

fn prune_and_list(cache: &Cache, prunes: bool) -> io::Result<pb::ImageCache> {
    let mut freed_bytes = 0;
    if prunes {
        freed_bytes = cache.evict_to(0)?;
        cache.delete_garbage()?;
    }
    let mut listed = cache.list()?;
    listed.sort_by_key(|image| std::cmp::Reverse(image.used));
    let images = listed.into_iter().take(MAX_LISTED).map(|image| pb::CachedImage {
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
