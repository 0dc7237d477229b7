//! Looks up this host's users, and acts with their rights.
//!
//! A lookup goes through NSS, and can wait for a directory server such as LDAP for any length of
//! time. So the daemons use the [`Resolver`], which looks up on other threads and has a deadline.

use std::{
    collections::BTreeMap,
    ffi::CString,
    io,
    os::fd::OwnedFd,
    path::Path,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use nix::unistd::{self, Uid};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::{Instant, timeout},
};

use crate::model::{User, printable, units::format_duration};

/// Below the 10 seconds that the master gives a new connection to show whose it is.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// A lookup cannot be interrupted, so one that has timed out keeps its thread until it returns.
const MAX_LOOKUP_THREADS: usize = 32;
/// How long a uid's name is used without asking again. That covers a burst of submissions, and is
/// short because the name decides which queues a user may submit to.
const NAME_TTL: Duration = Duration::from_secs(2);
/// The same, for a name that is only shown.
const DISPLAY_NAME_TTL: Duration = Duration::from_secs(60);
const MAX_CACHED_NAMES: usize = 1024;

/// Each message is to follow the name of a host, as in "this host has no user ana".
#[derive(Debug, thiserror::Error)]
pub enum AccountError {
    #[error("has no user {}\n  help: add that user there, with the uid that other hosts have", printable(.0))]
    Unknown(String),
    #[error(
        "knows {} as uid {found}, and not as {expected}\n  help: give each user one uid on all hosts",
        printable(name)
    )]
    OtherUid { name: String, found: u32, expected: u32 },
    #[error("cannot look up its users: {0}")]
    Failed(#[from] nix::Error),
    /// Whether the user exists is not known, and a later try may succeed.
    #[error(
        "could not look up user {} within {}\n  help: check its directory service with `getent passwd`, and try again",
        printable(.0), format_duration(LOOKUP_TIMEOUT)
    )]
    TimedOut(String),
}

impl AccountError {
    /// The directory gave no answer, as opposed to one that rules the user out.
    pub fn is_outage(&self) -> bool {
        // A host that lists a directory service which it never runs gives ENOENT for all but its
        // local users. Their tasks can still run there.
        matches!(self, Self::TimedOut(_))
            || matches!(self, Self::Failed(error) if *error != nix::Error::ENOENT)
    }
}

/// Callers who ask the same question at the same time share one lookup, so a user whose lookup is
/// stuck takes one thread however often they try.
#[derive(Clone)]
pub struct Resolver {
    /// [`ask_nss`], except in tests.
    ask: Arc<dyn Fn(&Query) -> Answer + Send + Sync>,
    threads: Arc<Semaphore>,
    state: Arc<Mutex<ResolverState>>,
}

#[derive(Default)]
struct ResolverState {
    /// The lookups under way. Each channel holds `None` until the answer has come.
    pending: BTreeMap<Query, watch::Receiver<Option<Answer>>>,
    names: BTreeMap<u32, CachedName>,
}

#[derive(Clone)]
struct CachedName {
    /// `None` if the uid has no name.
    name: Option<String>,
    asked_at: Instant,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Query {
    /// The answer lacks the user's groups, which can be slow to list.
    ByUid(u32),
    ByName(String),
}

/// `None` if there is no such user.
type Answer = nix::Result<Option<User>>;

/// The process's one resolver. Its methods must be called on a tokio runtime.
pub fn resolver() -> &'static Resolver {
    static RESOLVER: LazyLock<Resolver> = LazyLock::new(|| Resolver::new(ask_nss));
    &RESOLVER
}

impl Resolver {
    fn new(ask: impl Fn(&Query) -> Answer + Send + Sync + 'static) -> Self {
        let threads = Arc::new(Semaphore::new(MAX_LOOKUP_THREADS));
        Self { ask: Arc::new(ask), threads, state: Arc::default() }
    }

    /// The user of that name, with their groups on this host. It is never answered from the cache,
    /// because it decides whether a certificate still stands for its uid, and which groups a task gets.
    pub async fn find(&self, name: &str, expected_uid: Option<u32>) -> Result<User, AccountError> {
        let answer = self.answer_in_time(Query::ByName(name.to_owned())).await;
        let answer = answer.ok_or_else(|| AccountError::TimedOut(name.to_owned()))?;
        check_user(answer?, name, expected_uid)
    }

    /// A uid that has no name goes by its number. That is asked anew each time, so a user who has
    /// just been added is known at once. A lookup that fails is an error, and not an absence.
    pub async fn name_of(&self, uid: u32) -> Result<String, AccountError> {
        if let Some(CachedName { name: Some(name), asked_at }) = self.cached_name(uid)
            && asked_at.elapsed() < NAME_TTL
        {
            return Ok(name);
        }
        match self.answer_in_time(Query::ByUid(uid)).await {
            Some(Ok(Some(user))) => Ok(user.name),
            Some(Ok(None)) => Ok(uid.to_string()),
            Some(Err(error)) => Err(error.into()),
            None => Err(AccountError::TimedOut(uid.to_string())),
        }
    }

    /// Never waits, and is for display only. It gives the number until a lookup in the background
    /// has found the name.
    pub fn last_known_name(&self, uid: u32) -> String {
        let cached = self.cached_name(uid);
        if cached.as_ref().is_none_or(|cached| cached.asked_at.elapsed() >= DISPLAY_NAME_TTL) {
            self.start_or_join(Query::ByUid(uid));
        }
        cached.and_then(|cached| cached.name).unwrap_or_else(|| uid.to_string())
    }

    fn cached_name(&self, uid: u32) -> Option<CachedName> {
        self.state().names.get(&uid).cloned()
    }

    /// `None` after [`LOOKUP_TIMEOUT`].
    async fn answer_in_time(&self, query: Query) -> Option<Answer> {
        let mut lookup = self.start_or_join(query);
        let answer = timeout(LOOKUP_TIMEOUT, lookup.wait_for(Option::is_some)).await.ok()?.ok()?;
        answer.clone()
    }

    fn start_or_join(&self, query: Query) -> watch::Receiver<Option<Answer>> {
        let mut state = self.state();
        // A closed channel belongs to a lookup that was still queued when its runtime stopped.
        if let Some(lookup) = state.pending.get(&query)
            && lookup.has_changed().is_ok()
        {
            return lookup.clone();
        }
        let (sender, lookup) = watch::channel(None);
        state.pending.insert(query.clone(), lookup.clone());
        let resolver = self.clone();
        tokio::spawn(async move {
            let permit = resolver.threads.clone().acquire_owned().await;
            spawn_blocking(move || {
                sender.send_replace(Some(resolver.look_up_blocking(&query)));
                drop(permit);
            });
        });
        lookup
    }

    fn look_up_blocking(&self, query: &Query) -> Answer {
        let asked_at = Instant::now();
        let answer = (self.ask)(query);
        let mut state = self.state();
        state.pending.remove(query);
        if let Query::ByUid(uid) = query
            && let Ok(user) = &answer
        {
            if state.names.len() >= MAX_CACHED_NAMES {
                state.names.clear();
            }
            let name = user.as_ref().map(|user| user.name.clone());
            state.names.insert(*uid, CachedName { name, asked_at });
        }
        answer
    }

    fn state(&self) -> MutexGuard<'_, ResolverState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn check_user(
    user: Option<User>,
    name: &str,
    expected_uid: Option<u32>,
) -> Result<User, AccountError> {
    let user = user.ok_or_else(|| AccountError::Unknown(name.to_owned()))?;
    match expected_uid {
        Some(expected) if expected != user.uid => {
            Err(AccountError::OtherUid { name: name.to_owned(), found: user.uid, expected })
        }
        _ => Ok(user),
    }
}

fn ask_nss(query: &Query) -> Answer {
    let entry = match query {
        Query::ByUid(uid) => unistd::User::from_uid(Uid::from_raw(*uid))?,
        Query::ByName(name) => unistd::User::from_name(name)?,
    };
    let Some(entry) = entry else { return Ok(None) };
    let mut groups = Vec::new();
    if let Query::ByName(name) = query {
        let Ok(name) = CString::new(name.as_str()) else { return Ok(None) };
        groups.extend(unistd::getgrouplist(&name, entry.gid)?.into_iter().map(|gid| gid.as_raw()));
    }
    Ok(Some(User { name: entry.name, uid: entry.uid.as_raw(), gid: entry.gid.as_raw(), groups }))
}

/// Does `work` with the user's rights and no capabilities. Only the calling thread changes its ids,
/// and it must be root's.
pub fn as_user<T>(user: &User, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    use rustix::{
        process::{Gid, Uid, getegid, getgroups},
        thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid},
    };
    let own_gid = getegid();
    let own_groups = getgroups()?;
    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw_unchecked).collect();
    set_thread_groups(&groups)?;
    set_thread_res_gid(None, Gid::from_raw_unchecked(user.gid), None)?;
    set_thread_res_uid(None, Uid::from_raw_unchecked(user.uid), None)?;
    let result = work();
    set_thread_res_uid(None, Uid::ROOT, None)?;
    set_thread_res_gid(None, own_gid, None)?;
    set_thread_groups(&own_groups)?;
    result
}

/// Opens `path` with the user's rights. It follows no magic link, such as `/proc/self/fd/3`, since
/// that could lead to a file which this process has open and the user may not open.
pub fn open_as_user(user: &User, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let mode = Mode::from(if flags.contains(OFlags::CREATE) { 0o666 } else { 0 });
    as_user(user, || {
        Ok(openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_MAGICLINKS)?)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::{
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    };

    use tokio::time::advance;

    use super::*;

    #[tokio::test]
    async fn the_resolver_finds_this_hosts_root() {
        assert_eq!(resolver().name_of(0).await.unwrap(), "root");
        assert_eq!(resolver().find("root", Some(0)).await.unwrap().uid, 0);
        let mismatch = resolver().find("root", Some(1)).await;
        assert!(matches!(mismatch, Err(AccountError::OtherUid { found: 0, .. })));
        assert!(matches!(resolver().find("no\0one", None).await, Err(AccountError::Unknown(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_name_that_exists_is_cached_and_only_briefly() {
        let directory: Arc<Mutex<Option<User>>> = Arc::default();
        let set_name = |name: &str| {
            *directory.lock().unwrap() = Some(User { name: name.into(), ..User::root() });
        };
        let resolver = Resolver::new({
            let directory = directory.clone();
            move |_| Ok(directory.lock().unwrap().clone())
        });

        assert_eq!(resolver.name_of(0).await.unwrap(), "0");
        set_name("ana");
        assert_eq!(resolver.name_of(0).await.unwrap(), "ana");
        set_name("eve");
        assert_eq!(resolver.name_of(0).await.unwrap(), "ana");
        advance(NAME_TTL).await;
        assert_eq!(resolver.name_of(0).await.unwrap(), "eve");

        resolver.find("eve", None).await.unwrap();
        *directory.lock().unwrap() = None;
        assert!(matches!(resolver.find("eve", None).await, Err(AccountError::Unknown(_))));
    }

    #[tokio::test]
    async fn a_lookup_that_fails_is_not_taken_for_a_missing_name() {
        let resolver = Resolver::new(|_| Err(nix::Error::EIO));
        assert!(matches!(resolver.name_of(65534).await, Err(AccountError::Failed(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_lookup_times_out_and_takes_one_thread_however_often_it_is_tried() {
        let (unblock, blocked) = mpsc::channel::<()>();
        let blocked = Mutex::new(blocked);
        let stuck_lookups = Arc::new(AtomicUsize::new(0));
        let resolver = Resolver::new({
            let stuck_lookups = stuck_lookups.clone();
            move |query| {
                if matches!(query, Query::ByName(_)) {
                    stuck_lookups.fetch_add(1, SeqCst);
                    blocked.lock().unwrap().recv().ok();
                }
                Ok(Some(User::root()))
            }
        });

        for _ in 0..2 * MAX_LOOKUP_THREADS {
            // A paused clock does not move by itself while a blocking thread is at work.
            let (found, ()) = tokio::join!(resolver.find("ana", None), advance(LOOKUP_TIMEOUT));
            assert!(matches!(found, Err(AccountError::TimedOut(_))));
        }
        assert_eq!(resolver.name_of(0).await.unwrap(), "root");
        assert!(stuck_lookups.load(SeqCst) <= 1);
        drop(unblock);
        resolver.find("ana", None).await.unwrap();
    }
}
