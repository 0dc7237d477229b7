//! Keeps one caller from using up what the daemons need to serve the others.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

/// The limit on a user's connections, and again on their open streams, which cost agents descriptors.
pub const PER_USER: usize = 2048;

pub struct CallerLimit<K> {
    most: usize,
    exempt: Option<K>,
    /// The reference count of a caller's entry is how much they have taken.
    taken: Mutex<BTreeMap<K, Weak<()>>>,
}

impl CallerLimit<u32> {
    /// Root has no limit.
    pub fn per_user() -> Self {
        Self { exempt: Some(0), ..Self::new(PER_USER) }
    }
}

impl<K: Ord> CallerLimit<K> {
    pub fn new(most: usize) -> Self {
        Self { most, exempt: None, taken: Mutex::default() }
    }

    /// Takes one unit of the caller's quota, or `None` at the limit. Dropping it gives it back.
    pub fn take(&self, caller: K) -> Option<Arc<()>> {
        let mut taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(share) = taken.get(&caller).and_then(Weak::upgrade) else {
            let share = Arc::new(());
            taken.retain(|_, entry| entry.strong_count() > 0);
            taken.insert(caller, Arc::downgrade(&share));
            return Some(share);
        };
        (self.exempt == Some(caller) || Arc::strong_count(&share) <= self.most).then_some(share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_users_limit_is_not_anothers_or_roots() {
        let quota = CallerLimit::per_user();
        let take_all = |uid| (0..2 * PER_USER).map_while(|_| quota.take(uid)).collect::<Vec<_>>();
        let mut taken = take_all(1);
        assert_eq!(
            [taken.len(), take_all(2).len(), take_all(0).len()],
            [1, 1, 2].map(|n| n * PER_USER)
        );
        taken.pop();
        assert_eq!(take_all(1).len(), 1);
    }
}
