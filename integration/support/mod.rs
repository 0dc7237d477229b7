//! The harness.

mod browser;
mod cgroups;
mod daemon;
mod driver;
pub mod grpc;
mod images;
mod needs;
mod network;
mod process;
mod proxy;
mod sandbox;
mod terminal;

use std::{panic::resume_unwind, path::PathBuf, process::ExitCode, sync::Arc, thread};

use libtest_mimic::{Arguments, Completion, Trial};

pub use self::{
    browser::Browser,
    daemon::Daemon,
    driver::{GPUS, has_real_driver},
    images::{Layer, REGISTRY},
    needs::grpc_python,
    network::{Network, USERS},
    process::{Background, CommandExt, Process},
    proxy::{PROXY, Proxy, Treat},
    sandbox::{ANA, BEN, ROOT, Sandbox, states},
    terminal::Terminal,
};

pub struct Test {
    pub name: String,
    pub body: Box<dyn Fn(&Sandbox) + Send>,
    pub device_control: Option<&'static str>,
}

/// Lists test functions. Those marked `both` run once for each kind of device control.
#[macro_export]
macro_rules! tests {
    ($($name:ident $($both:ident)?),* $(,)?) => {
        pub fn tests() -> Vec<$crate::support::Test> {
            let mut tests = Vec::new();
            $(
                let both: &[&str] = &[$(stringify!($both))?];
                let controls = if both.is_empty() { vec![None] } else { vec![Some("v1"), Some("ebpf")] };
                for device_control in controls {
                    let name = stringify!($name).to_owned();
                    tests.push($crate::support::Test { name, body: Box::new($name), device_control });
                }
            )*
            tests
        }
    };
}

pub fn run(tests: impl Iterator<Item = Test>) -> ExitCode {
    let arguments = Arguments::from_args();
    let will_run = !arguments.list && nix::unistd::geteuid().is_root();
    if will_run && cgroups::is_pure_v2() && cgroups::are_writable() {
        cgroups::prepare_pure_v2();
    }
    let tools = will_run.then(driver::build_tools);
    let tools_path = Arc::new(tools.as_ref().map(|dir| dir.path().to_owned()).unwrap_or_default());
    libtest_mimic::run(&arguments, tests.map(|test| trial(test, tools_path.clone())).collect())
        .exit_code()
}

fn trial(test: Test, tools: Arc<PathBuf>) -> Trial {
    let name =
        test.name.clone() + &test.device_control.map(|c| format!("/{c}")).unwrap_or_default();
    Trial::ignorable_test(name, move || match needs::first_lacking(&test) {
        Some(lack) if std::env::var_os("CI").is_some() => Err(lack.into()),
        Some(lack) => Ok(Completion::ignored_with(lack)),
        None => {
            // The sandbox's mount namespace is this thread's, and ends with it.
            let outcome = thread::spawn(move || {
                let sandbox = Sandbox::new(&tools, test.device_control);
                (test.body)(&sandbox);
                sandbox.assert_nothing_is_left();
            });
            outcome.join().unwrap_or_else(|panic| resume_unwind(panic));
            Ok(Completion::Completed)
        }
    })
}
