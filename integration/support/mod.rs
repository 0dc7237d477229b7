//! The harness of the root suite: lists the tests, skips those that the host cannot run, and runs
//! each of the others in a `Sandbox` of its own.

mod browser;
mod cgroups;
mod clock;
mod daemon;
mod dead_mount;
mod driver;
pub mod grpc;
mod images;
mod needs;
mod network;
mod nvidia;
mod process;
mod proxy;
mod sandbox;
mod terminal;
mod test_host;

use std::{panic::resume_unwind, path::PathBuf, process::ExitCode, sync::Arc, thread};

use libtest_mimic::{Arguments, Completion, Trial};

pub use self::{
    browser::Browser,
    daemon::Daemon,
    driver::{GPUS, has_real_driver},
    images::{Layer, REGISTRY},
    needs::{grpc_python, python_with, released_binary, unpacked},
    network::{Network, USERS},
    process::{Background, CommandExt, Process},
    proxy::{PROXY, Proxy, Reply},
    sandbox::{ANA, BEN, ROOT, Sandbox, states},
    terminal::Terminal,
};

/// One run of a test function. A function has several if it is marked in `tests!`.
pub struct Test {
    pub name: &'static str,
    pub body: fn(&Sandbox),
    /// The agents' `--device-control`: `v1` or `ebpf`. With `None`, they choose for themselves.
    pub device_control: Option<&'static str>,
    /// The driver series, such as `535`, whose real NVML it uses. With `None`, it uses a stand-in.
    pub nvidia: Option<&'static str>,
}

/// Defines a file's `tests()` from a list of its test functions. Marks may follow each name:
///
/// - `both`: run once with each kind of device control, cgroup v1 and eBPF.
/// - `nvml`: run once on each series of NVIDIA's real libraries.
/// - `nvml535`: run on the real libraries of series 535 only.
#[macro_export]
macro_rules! tests {
    ($($name:ident $($mark:ident)*),* $(,)?) => {
        pub fn tests() -> Vec<$crate::support::Test> {
            let each = [$($crate::support::variants(stringify!($name), $name, &[$(stringify!($mark)),*])),*];
            each.into_iter().flatten().collect()
        }
    };
}

/// Expands a test function into one `Test` for each combination that its marks ask for.
pub fn variants(name: &'static str, body: fn(&Sandbox), marks: &[&str]) -> Vec<Test> {
    let mut controls = vec![None];
    let mut series = vec![None];
    for mark in marks {
        match *mark {
            "both" => controls = vec![Some("v1"), Some("ebpf")],
            "nvml" => series = vec![Some("535"), Some("550")],
            "nvml535" => series = vec![Some("535")],
            unknown => panic!("{name} is marked {unknown}, which is not a known mark"),
        }
    }
    let with = |device_control| {
        series.iter().map(move |&nvidia| Test { name, body, device_control, nvidia })
    };
    controls.into_iter().flat_map(with).collect()
}

/// The suite's `main`.
pub fn run(tests: impl Iterator<Item = Test>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    let mut tests: Vec<Test> = tests.collect();
    test_host::select(&mut tests, &arguments);
    // A test spends most of its time waiting for a daemon, so run two for each core.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert(cores * 2);
    let will_run = !arguments.list && nix::unistd::geteuid().is_root();
    if will_run && cgroups::is_pure_v2() && cgroups::are_writable() {
        cgroups::prepare_pure_v2();
    }
    let tools = will_run.then(driver::build_tools);
    let tools_path = Arc::new(tools.as_ref().map(|dir| dir.path().to_owned()).unwrap_or_default());
    libtest_mimic::run(
        &arguments,
        tests.into_iter().map(|test| trial(test, tools_path.clone())).collect(),
    )
    .exit_code()
}

/// Wraps a test for the runner: checks what it needs, runs it in a sandbox, and checks for leaks.
fn trial(test: Test, tools: Arc<PathBuf>) -> Trial {
    let parts = [Some(test.name), test.device_control, test.nvidia];
    let name = parts.into_iter().flatten().collect::<Vec<_>>().join("/");
    Trial::ignorable_test(name, move || match needs::first_unmet(&test) {
        Some(reason) if std::env::var_os("CI").is_some() => Err(reason.into()),
        Some(reason) => Ok(Completion::ignored_with(reason)),
        None => {
            // The sandbox unshares its thread's mount namespace, so each test needs a new thread.
            let outcome = thread::spawn(move || {
                let sandbox = Sandbox::new(&tools, &test);
                (test.body)(&sandbox);
                sandbox.assert_nothing_is_left();
            });
            outcome.join().unwrap_or_else(|panic| resume_unwind(panic));
            Ok(Completion::Completed)
        }
    })
}
