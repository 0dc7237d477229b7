//! The timeouts that the supervisor, the prober and the workers share.

use std::time::Duration;

/// How long a sample waits for one GPU, unless half of `--nvml-timeout` is less. It is short,
/// because each GPU task's launch waits for a sample. A GPU that misses it is only withheld: its
/// child is killed after the whole `--nvml-timeout`.
pub const SAMPLE_TIMEOUT: Duration = Duration::from_secs(2);

/// The delay before a failed child is started again doubles from the first of these to the second.
pub const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
pub const MAX_RETRY_DELAY: Duration = Duration::from_secs(15);
