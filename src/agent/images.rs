//! The agent's part in the cache of images, which its executors fill.

use std::{
    io,
    time::{Duration, UNIX_EPOCH},
};

use tokio::task::spawn_blocking;

use crate::{image::Cache, rpc::pb};

const TIDY_EVERY: Duration = Duration::from_secs(60);
/// So that the answer fits in one message.
const MOST_LISTED: usize = 500;

/// Also removes what an executor that was killed has left.
pub async fn keep(cache: Cache) {
    loop {
        let cache = cache.clone();
        if let Ok(Err(error)) =
            spawn_blocking(move || cache.tidy().and_then(|()| cache.sync())).await
        {
            tracing::warn!("cannot tidy the cache of images: {error}");
        }
        tokio::time::sleep(TIDY_EVERY).await;
    }
}

pub async fn describe(cache: Cache, prunes: bool) -> pb::ImageCache {
    let described =
        spawn_blocking(move || look(&cache, prunes)).await.map_err(io::Error::from).flatten();
    described
        .unwrap_or_else(|error| pb::ImageCache { error: error.to_string(), ..Default::default() })
}

fn look(cache: &Cache, prunes: bool) -> io::Result<pb::ImageCache> {
    let mut freed_bytes = 0;
    if prunes {
        freed_bytes = cache.evict_to(0)?;
        cache.delete_rubbish()?;
    }
    let mut listed = cache.list()?;
    listed.sort_by_key(|image| std::cmp::Reverse(image.used));
    let images = listed.into_iter().take(MOST_LISTED).map(|image| pb::CachedImage {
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
