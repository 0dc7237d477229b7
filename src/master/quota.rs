//! Keeps one user from using up what the daemons need to serve the others. Root has no quota.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

/// For connections, and again for open streams, each of which may cost an agent descriptors.
pub const PER_USER: usize = 2048;

/// A user's count is that of the references to their entry.
#[derive(Default)]
pub struct Quota(Mutex<HashMap<u32, Arc<()>>>);

impl Quota {
    /// It is given back by being dropped.
    pub fn take(&self, uid: u32) -> Option<Arc<()>> {
        let mut users = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let taken = users.entry(uid).or_default();
        (uid == 0 || Arc::strong_count(taken) <= PER_USER).then(|| taken.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_users_limit_is_not_anothers_or_roots() {
        let quota = Quota::default();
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
