//! Gives each task's command a pid that no other task's has. Programs put their pid in the names of
//! files, and tasks share `/tmp` and home directories.

use std::fs;

/// The kernel gives out no lower pid once it has passed this one.
const RESERVED_PIDS: u64 = 300;

/// Derived from the calling executor's pid, which is unique on the host for as long as the task runs.
pub fn command_pid() -> Option<u64> {
    let pid_max = fs::read_to_string("/proc/sys/kernel/pid_max").ok()?.trim().parse().ok()?;
    spread(std::process::id().into(), pid_max)
}

/// Makes `pid` the next in this PID namespace. Without that, as when `/proc/sys` is read-only, the
/// task still runs and is still isolated.
pub fn set_next(pid: u64) {
    fs::write("/proc/sys/kernel/ns_last_pid", (pid - 1).to_string()).ok();
}

/// A one-to-one map that puts close pids far apart, so that the commands' children differ too.
fn spread(pid: u64, pid_max: u64) -> Option<u64> {
    let count = pid_max.checked_sub(RESERVED_PIDS).filter(|&count| count > 0)?;
    // Multiples of the golden ratio keep the greatest distances from each other.
    let stride = (count * 618_034 / 1_000_000..).find(|&stride| are_coprime(stride, count))?;
    Some(RESERVED_PIDS + pid * stride % count)
}

fn are_coprime(a: u64, b: u64) -> bool {
    if b == 0 { a == 1 } else { are_coprime(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_executors_give_the_same_pid_and_neighbours_give_distant_ones() {
        let sorted = |pids: std::ops::Range<u64>| {
            let mut spread: Vec<u64> = pids.map(|pid| spread(pid, 32768).unwrap()).collect();
            spread.sort_unstable();
            spread
        };
        assert!(sorted(300..32768).into_iter().eq(300..32768));
        assert!(sorted(5000..5016).windows(2).all(|pair| pair[1] - pair[0] > 1000));
    }
}
