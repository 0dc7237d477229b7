//! Conversion of the messages about fetching images.

use super::{WireError, decode_duration, pb};
use crate::model::{CachedImage, FetchId, FetchImage, FetchState};

/// The master keeps each report's message, and may store it as the end of an attempt.
const MAX_MESSAGE_BYTES: usize = 8 << 10;

impl From<FetchImage> for pb::FetchImage {
    fn from(FetchImage { id, image, user, job, attempt, checks_user }: FetchImage) -> Self {
        Self { id, image: Some(image.into()), user: Some(user.into()), job, attempt, checks_user }
    }
}

impl TryFrom<pb::FetchImage> for FetchImage {
    type Error = WireError;

    fn try_from(fetch: pb::FetchImage) -> Result<Self, WireError> {
        let pb::FetchImage { id, image, user, job, attempt, checks_user } = fetch;
        let image = image.ok_or(WireError::Missing("image"))?.try_into()?;
        let user = user.ok_or(WireError::Missing("user"))?.try_into()?;
        Ok(Self { id, image, user, job, attempt, checks_user })
    }
}

pub fn encode_report(id: FetchId, state: FetchState) -> pb::FetchReport {
    let ended = pb::FetchReport { id, has_ended: true, ..Default::default() };
    match state {
        FetchState::Pulling { progress, remaining } => pb::FetchReport {
            id,
            message: progress,
            remaining_ms: remaining.as_millis() as u64,
            ..Default::default()
        },
        FetchState::Done => ended,
        FetchState::Failed(message) => pb::FetchReport { message, has_failed: true, ..ended },
    }
}

impl From<pb::FetchReport> for FetchState {
    fn from(report: pb::FetchReport) -> Self {
        let mut message = report.message;
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        if report.has_failed {
            Self::Failed(message)
        } else if report.has_ended {
            Self::Done
        } else {
            Self::Pulling { progress: message, remaining: decode_duration(report.remaining_ms) }
        }
    }
}

impl From<Vec<CachedImage>> for pb::CachedImages {
    fn from(images: Vec<CachedImage>) -> Self {
        let entry = |CachedImage { reference, uid }| pb::cached_images::Entry { reference, uid };
        Self { images: images.into_iter().map(entry).collect() }
    }
}

impl From<pb::CachedImages> for Vec<CachedImage> {
    fn from(cached: pb::CachedImages) -> Self {
        let image = |pb::cached_images::Entry { reference, uid }| CachedImage { reference, uid };
        cached.images.into_iter().map(image).collect()
    }
}
