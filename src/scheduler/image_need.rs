//! A job's image, in the few bytes that the scheduler compares.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::model::{FetchId, Image};

/// The image that a job's tasks wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageNeed {
    pub(super) fetch: FetchId,
    /// A hash.
    pub(super) reference: u64,
    pub(super) pulls_anew: bool,
}

impl ImageNeed {
    /// `image` includes its login.
    pub fn new(image: &Image, uid: u32) -> Self {
        let Image { source, login, pulls_anew, .. } = image;
        let reference = hash(source.to_string());
        let login = login.as_ref().map(|login| (&login.username, &login.secret));
        let fetch = hash((reference, uid, login, pulls_anew));
        Self { fetch, reference, pulls_anew: *pulls_anew }
    }
}

/// The hasher has fixed keys, so equal values give equal hashes in every run.
pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
