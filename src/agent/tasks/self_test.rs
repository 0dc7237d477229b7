//! Tests what any launch needs of the host: its disk, descriptors, devices, cgroups and user
//! directory.

use std::{
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use tokio::time::timeout;

use super::launch::Launcher;
use crate::{
    agent::{blocking_pool::BlockingPool, storage::AttemptDir},
    gpu::Inventory,
    model::units::format_duration,
    os::{accounts, descriptors, disk},
};

/// Longer than a user lookup may take, so that its own error is the one that is shown.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Enough for several launches, so that the agent does not reopen for only one.
const SPARE_DESCRIPTORS: usize = 32;
/// No file has this name, so its lookup goes on to the directory server.
const ABSENT_USER: &str = "berth-self-test";

/// `pool` has one thread, so that a test which is stuck is not joined by more.
pub async fn run(
    launcher: Arc<Launcher>,
    inventory: Arc<Inventory>,
    pool: BlockingPool,
) -> Result<(), String> {
    let tests = async {
        let checked = pool.run(move || test_files_and_cgroups(&launcher, &inventory)).await;
        checked.map_err(|error| error.to_string())?;
        match accounts::resolver().find(ABSENT_USER, None).await {
            Err(error) if error.is_outage() => Err(format!("this host {error}")),
            _ => Ok(()),
        }
    };
    let too_slow = || format!("its disk has not answered for {}", format_duration(TIMEOUT));
    timeout(TIMEOUT, tests).await.unwrap_or_else(|_| Err(too_slow()))
}

fn test_files_and_cgroups(launcher: &Launcher, inventory: &Inventory) -> io::Result<()> {
    descriptors::ensure_spare(SPARE_DESCRIPTORS)?;
    let dir = launcher.storage.parent_dir(AttemptDir::Live);
    if !disk::has_room_for_jobs(&dir) {
        let root = launcher.storage.root().display();
        let problem = format!("the disk that holds {root} is full\n  help: free some space there");
        return Err(io::Error::other(problem));
    }
    let written = tempfile::tempfile_in(&dir).and_then(|mut file| file.write_all(&[0; 4096]));
    written
        .map_err(|error| io::Error::other(format!("cannot write in {}: {error}", dir.display())))?;
    inventory.nodes(&[]).map_err(io::Error::other)?;
    launcher.test_containerizer()
}
