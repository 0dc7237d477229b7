//! Lets a test kill a daemon at an exact step. Release builds leave it out.

/// Kills this process with SIGKILL if `BERTH_CRASH_AT` names this step.
pub fn reach(step: impl std::fmt::Display) {
    if cfg!(debug_assertions)
        && std::env::var_os("BERTH_CRASH_AT").is_some_and(|at| *at == *step.to_string())
    {
        nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL).ok();
    }
}
