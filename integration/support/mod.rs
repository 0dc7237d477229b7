//! The harness.

mod browser;
mod cgroups;
mod daemon;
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
    needs::{grpc_python, unpacked},
    network::{Network, USERS},
    process::{Background, CommandExt, Process},
    proxy::{PROXY, Proxy, Treat},
    sandbox::{ANA, BEN, ROOT, Sandbox, states},
    terminal::Terminal,
};

pub struct Test {
    pub name: &'static str,
    pub body: fn(&Sandbox),
    pub device_control: Option<&'static str>,
    /// The series of NVIDIA's own libraries that it runs on, instead of the library stand-in.
    pub nvidia: Option<&'static str>,
}

/// Lists test functions. One marked `both` runs once for each kind of device control. One marked
/// `nvml` runs on each series of NVIDIA's own libraries, and one marked `nvml535` on that alone.
#[macro_export]
macro_rules! tests {
    ($($name:ident $($mark:ident)*),* $(,)?) => {
        pub fn tests() -> Vec<$crate::support::Test> {
            let each = [$($crate::support::variants(stringify!($name), $name, &[$(stringify!($mark)),*])),*];
            each.into_iter().flatten().collect()
        }
    };
}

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

pub fn run(tests: impl Iterator<Item = Test>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    let mut tests: Vec<Test> = tests.collect();
    test_host::select(&mut tests, &arguments);
    // Most of a test's time goes to waiting for a daemon.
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

fn trial(test: Test, tools: Arc<PathBuf>) -> Trial {
    let parts = [Some(test.name), test.device_control, test.nvidia];
    let name = parts.into_iter().flatten().collect::<Vec<_>>().join("/");
    Trial::ignorable_test(name, move || match needs::first_lacking(&test) {
        Some(lack) if std::env::var_os("CI").is_some() => Err(lack.into()),
        Some(lack) => Ok(Completion::ignored_with(lack)),
        None => {
            // The sandbox's mount namespace is this thread's, and ends with it.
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
