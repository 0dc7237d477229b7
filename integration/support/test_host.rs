//! Which tests the emulated host runs. Emulation is slow, so it repeats only those whose result
//! could differ there.

use libtest_mimic::Arguments;

use super::Test;

/// Each is the last word of a test's name.
const REPEATED: &[&str] = &[
    // Limits and use are other files on cgroup v2.
    "RunningOutOfMemoryEndsTheWholeTaskAndSaysSo",
    "ATaskSeesItsOwnLimits",
    "TheCpuCapThrottles",
    "TheProcessLimitStopsAForkBomb",
    "UseIsShownLiveAndKeptAfterTheEnd",
    // One hierarchy holds the fence and the limits, and is found, made and removed otherwise.
    "VerifyDeviceAccess",
    "BlockDevicesAndUnlistedDevicesAreDenied",
    "AGpuIsGrantedAgainOnlyWhenStubbornChildrenAreGone",
    "AFailedLaunchLeaksNothing",
    "ATaskCanNeitherLeaveItsCgroupNorChangeItsRules",
    "NamespacesOfItsOwnGetATaskNoFurther",
    "ALongTaskKeepsItsPidGpuAndFenceAcrossRestarts",
    "AContainerDiesWithItsExecutor",
    "WhatHasNoOwnerIsRemoved",
    "ASlowTeardownHoldsOnlyItsOwnGpus",
    "ExecIsDeniedWhatItsTaskIsDenied",
    "LocalShowsTheFenceOnSimulatedGpusAndLeavesNothing",
    "LocalEndsItsJobHoweverItEnds",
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

/// On the test host, and unless a name was asked for, keeps only those that are meant for it.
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
