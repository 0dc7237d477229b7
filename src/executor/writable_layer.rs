//! Stops a task that writes too much to its image's files. The kernel can limit a directory's size
//! only on some file systems, so this measures it, as the kubelet does.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{sync::mpsc, task::spawn_blocking, time::sleep};

use crate::model::{Kill, Reason};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Other tasks may free space as fast as this one takes it, so it is measured this often in any case.
const MAX_CHECKS_UNMEASURED: u32 = 60;

pub async fn enforce_limit(layer: PathBuf, max_bytes: u64, kills: mpsc::UnboundedSender<Kill>) {
    let mut watch = Watch { layer, max_bytes, at_most: 0, last_free: None, checks_unmeasured: 0 };
    loop {
        sleep(CHECK_INTERVAL).await;
        let check = move || (watch.is_over_limit(), watch);
        match spawn_blocking(check).await {
            Ok((false, unchanged)) => watch = unchanged,
            Ok((true, _)) => break,
            Err(_) => return,
        }
    }
    // A grace period would let it fill the disk.
    kills.send(Kill { reason: Reason::DiskLimit, grace: Some(Duration::ZERO) }).ok();
}

struct Watch {
    layer: PathBuf,
    max_bytes: u64,
    /// The size as last measured, plus all that the disk has lost since.
    at_most: u64,
    last_free: Option<u64>,
    checks_unmeasured: u32,
}

impl Watch {
    /// A walk over the layer is slow, so it is skipped while the disk's free space rules excess out.
    fn is_over_limit(&mut self) -> bool {
        let disk = rustix::fs::statvfs(&self.layer).ok();
        let free = disk.map(|disk| disk.f_bfree.saturating_mul(disk.f_frsize));
        let lost = self.last_free.zip(free).map(|(before, now)| before.saturating_sub(now));
        self.at_most = self.at_most.saturating_add(lost.unwrap_or(u64::MAX));
        self.last_free = free;
        self.checks_unmeasured += 1;
        if self.at_most > self.max_bytes || self.checks_unmeasured >= MAX_CHECKS_UNMEASURED {
            self.at_most = bytes_in(&self.layer);
            self.checks_unmeasured = 0;
        }
        self.at_most > self.max_bytes
    }
}

fn bytes_in(root: &Path) -> u64 {
    let mut bytes = 0;
    let mut unvisited = vec![root.to_owned()];
    while let Some(dir) = unvisited.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            if metadata.is_dir() {
                unvisited.push(entry.path());
            }
            // Each hard link to a file counts for its part of it.
            let links = if metadata.is_dir() { 1 } else { metadata.nlink().max(1) };
            bytes += metadata.blocks() * 512 / links;
        }
    }
    bytes
}
