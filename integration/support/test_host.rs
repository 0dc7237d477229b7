//! Which tests the emulated host runs. Emulation is slow, so it repeats only those whose result
//! could differ there.

use libtest_mimic::Arguments;

use super::Test;

/// The tests that run there too, each by its name without the needs at its start.
const REPEATED: &[&str] = &[
    // Limits and usage are in different files under cgroup v2.
    "RunningOutOfMemoryEndsTheWholeTaskAndSaysSo",
    "ATaskSeesItsOwnLimits",
    "TheCpuCapThrottles",
    "OtherTasksLeaveAPinnedTasksCpusUntilItEnds",
    "TheProcessLimitStopsAForkBomb",
    "UsageIsShownLiveAndKeptAfterTheEnd",
    // Under cgroup v2 one hierarchy has both the device rules and the limits, and Berth finds,
    // makes and removes its cgroups differently.
    "VerifyDeviceAccess",
    "BlockDevicesAndUnlistedDevicesAreDenied",
    "AGpuIsGrantedAgainOnlyWhenAllOfATasksProcessesAreGone",
    "AFailedLaunchLeaksNothing",
    "ATaskCanNeitherLeaveItsCgroupNorChangeItsRules",
    "AUserNamespaceGivesATaskNoMoreAccess",
    "TheFenceHoldsInsideAUserNamespace",
    "ALongTaskKeepsItsPidGpuAndFenceAcrossRestarts",
    "AContainerDiesWithItsExecutor",
    "AContainerWithNoRecordIsRemoved",
    "ASlowTeardownHoldsOnlyItsOwnGpus",
    "ExecIsDeniedWhatItsTaskIsDenied",
    "LocalShowsTheFenceOnSimulatedGpusAndLeavesNothing",
    "LocalEndsItsJobOnAnySignal",
    "AFenceDeniesTheManagedGpusUntilItIsLifted",
    "AFenceAroundTheAgentIsRefused",
    "AnAgentWithoutRootOrDeviceControlDoesNotStart",
    "DoctorPassesAGoodHostAndProvesTheFence",
    "DoctorNamesWhatTheHostLacks",
    // Mounts, overlayfs and seccomp, on Debian's kernel and beside systemd.
    "PrivilegesAreDropped",
    "TheDaemonsStateAndTheHostsServicesAreOutOfReach",
    "SeccompRefusesWhatNoTaskNeedsAndSparesDebuggers",
    "MountsThatTheHostMakesLaterReachATask",
    "VolumesAndSharedMemoryNeedNoImage",
    "NothingInAnImageReachesTheHostOrGainsAPrivilege",
    "NvidiaSmiListsExactlyTheGrantedGpus",
    "NoProcessHasAQuarantinedOrUnmanagedGpuOpen",
];

/// On the test host, keeps only the `TESTHOST` tests and those in `REPEATED`, unless the command
/// line names tests. On any host, checks that each entry of `REPEATED` is a test.
pub fn select(tests: &mut Vec<Test>, arguments: &Arguments) {
    let is_named = |test: &Test, word: &str| test.name.rsplit('_').next() == Some(word);
    for word in REPEATED {
        assert!(tests.iter().any(|test| is_named(test, word)), "there is no test {word}");
    }
    if std::env::var_os("BERTH_TEST_HOST").is_some() && arguments.filter.is_none() {
        tests.retain(|test| {
            test.name.contains("_TESTHOST_") || REPEATED.iter().any(|word| is_named(test, word))
        });
    }
}
