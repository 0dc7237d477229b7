//! Starts etcd for a test.

use std::{
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    time::Duration,
};

use tempfile::TempDir;
use tokio::{runtime::Handle, sync::oneshot};

use super::super::{
    etcd::{Etcd, EtcdError},
    *,
};

/// A real etcd on loopback, and a runtime for its clients.
pub struct Server {
    pub child: Child,
    pub url: String,
    pub runtime: Handle,
    pub _stop: oneshot::Sender<()>,
    pub _dir: TempDir,
}

impl Server {
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let any_port = "http://127.0.0.1:0";
        let mut command = Command::new("etcd");
        command.args(["--listen-client-urls", any_port, "--advertise-client-urls", any_port]);
        command.args([
            "--listen-peer-urls",
            any_port,
            "--heartbeat-interval=20",
            "--election-timeout=100",
        ]);
        let mut child =
            command.current_dir(&dir).process_group(0).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let line =
            log.find(|line| line.contains("serving") && line.contains("127.0.0.1:")).unwrap();
        let port: String = line
            .split("127.0.0.1:")
            .nth(1)
            .unwrap()
            .chars()
            .take_while(char::is_ascii_digit)
            .collect();
        std::thread::spawn(move || log.count());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel::<()>());
        std::thread::spawn(move || runtime.block_on(stopped));
        Self {
            child,
            url: format!("http://127.0.0.1:{port}"),
            runtime: handle,
            _stop: stop,
            _dir: dir,
        }
    }

    pub fn client(&self) -> Etcd {
        Etcd::new(etcd::Config {
            urls: vec![self.url.clone()],
            prefix: "/berth/".into(),
            authority: None,
            certificate: None,
            lease: Duration::from_secs(120),
            quota: 2 << 30,
        })
        .unwrap()
    }

    pub fn ctl(&self, words: &str) -> String {
        let mut command = Command::new("etcdctl");
        let output =
            command.args(["--endpoints", &self.url]).args(words.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn lead(&self, index: &Path) -> Result<Store, EtcdError> {
        self.lead_with(index, |_| ())
    }

    pub fn lead_with(
        &self,
        index: &Path,
        change: impl FnOnce(&mut etcd::Config),
    ) -> Result<Store, EtcdError> {
        let mut store = Store::open_index(index).unwrap();
        let mut etcd = self.client();
        change(&mut etcd.config);
        let elected = etcd::stand_by(&etcd, &mut store, Some("head:7070".into()), |_, _| ());
        self.runtime.block_on(elected).map(|leadership| store.leading(leadership))
    }

    pub fn depose(&self) {
        self.ctl("del /berth/leader");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
