//! The async runtime that commands run on.

/// Runs `work` on this thread alone. One thread is enough for a client, a master or an agent, and
/// is the quickest to start. Blocking tasks that are still running at the end are abandoned.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
