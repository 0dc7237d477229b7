//! Runs one of an operator's programs, within a time limit.

use std::{
    fs::File,
    io::{self, Seek, Write},
    path::PathBuf,
    process::ExitStatus,
    time::{Duration, Instant},
};

use rustix::fs::{MemfdFlags, memfd_create};
use tokio::{io::AsyncReadExt, net::unix::pipe, process::Command, time::timeout};

use crate::model::{printable, units::format_duration};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const KEPT_OUTPUT_BYTES: usize = 512;
/// How long a hook that has been killed is waited for. One that is stuck in the kernel outlasts it.
const KILL_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Hook {
    /// For messages, such as `prolog`.
    pub name: &'static str,
    pub path: PathBuf,
    pub timeout: Duration,
}

impl Hook {
    /// It gets only `variables` and a `PATH`. The error has the first line that it printed.
    pub async fn run(&self, variables: &[(&str, String)], input: &[u8]) -> Result<(), String> {
        let (name, began) = (self.name, Instant::now());
        let ended = timeout(self.timeout + KILL_PATIENCE, self.execute(variables, input)).await;
        match ended {
            Ok(Ok((status, _))) if status.success() => Ok(()),
            Ok(Err(error)) => Err(format!("the {name} could not be started: {error}")),
            Ok(Ok((status, output))) if began.elapsed() < self.timeout => {
                let output = String::from_utf8_lossy(&output);
                let line = output.lines().map(str::trim).find(|line| !line.is_empty());
                let reason = line.map_or(status.to_string(), |line| printable(line).into_owned());
                Err(format!("the {name} failed: {reason}"))
            }
            _ => Err(format!("the {name} took longer than {}", format_duration(self.timeout))),
        }
    }

    async fn execute(
        &self,
        variables: &[(&str, String)],
        input: &[u8],
    ) -> io::Result<(ExitStatus, Vec<u8>)> {
        let mut stdin = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
        stdin.write_all(input)?;
        stdin.rewind()?;
        let (reader, writer) = io::pipe()?;
        let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
        // `timeout` kills the whole process group, also if this daemon has died by then. And if the
        // hook is on a dead mount, it is not this thread that waits for it to start.
        let mut child = Command::new("timeout")
            .args(["--signal=KILL", &self.timeout.as_secs_f64().to_string()])
            .arg(&self.path)
            .env_clear()
            .env("PATH", PATH)
            .envs(variables.iter().cloned())
            .current_dir("/")
            .stdin(stdin)
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let mut output = Vec::new();
        let mut buffer = [0; 4096];
        // A process that the hook leaves behind may keep the pipe open, so its exit ends the wait.
        let status = loop {
            tokio::select! {
                status = child.wait() => break status?,
                read = reader.read(&mut buffer) => match read? {
                    0 => break child.wait().await?,
                    count => output.extend(&buffer[..count]),
                },
            }
            output.truncate(KEPT_OUTPUT_BYTES);
        };
        let unread = rustix::io::read(&reader, &mut buffer).unwrap_or(0);
        output.extend(&buffer[..unread]);
        output.truncate(KEPT_OUTPUT_BYTES);
        Ok((status, output))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The shell reads the script from its input.
    async fn run(script: &str, timeout: Duration) -> Result<(), String> {
        Hook { name: "check", path: "/bin/sh".into(), timeout }
            .run(&[("A", "1".into())], script.as_bytes())
            .await
    }

    #[tokio::test]
    async fn a_failure_is_told_by_its_first_line_its_code_or_its_time() {
        let run_patiently = |script| run(script, Duration::from_secs(600));
        let failed = |reason| Err(format!("the check failed: {reason}"));
        assert_eq!(run_patiently("test $A = 1 && test -z \"$CARGO\"").await, Ok(()));
        assert_eq!(run_patiently("exit 3").await, failed("exit status: 3"));
        let noisy = "printf '\\r\\n no /data \\r\\n' >&2; seq 100000; false";
        assert_eq!(run_patiently(noisy).await, failed("no /data"));
        let late = run("sleep 600", Duration::from_millis(100)).await;
        assert_eq!(late, Err("the check took longer than 100ms".to_owned()));
    }
}
