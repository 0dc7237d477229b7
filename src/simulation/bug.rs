//! Bugs that a test can plant around the state machines, to show that the checks can fail.

#[derive(Clone, Copy, PartialEq)]
pub enum Bug {
    RecoveryForgetsGpus,
    ArchiveIsNotKept,
    AnswerComesBeforeCommit,
    EarlyKillIsDropped,
    TimersFollowWallClock,
    HostFaultCounts,
    TimeLimitIsNotRepeated,
}
