//! The steps of a launch, in an order that a crash between any two of them cannot harm.

use std::{io, os::unix::net::UnixListener, path::Path};

use crate::agent::{
    real_host::RealHost,
    state_machine::Host,
    storage::{AttemptDir, Record},
};
use crate::{
    containerizer::{Channel, Request},
    image::ImagePull,
    model::{AttemptId, Launch},
    os::{crash_point, if_present},
    spool::{self, ExecutorConfig, OpenDir},
};

impl RealHost {
    /// `None` if a GPU is taken.
    pub fn start_executor(
        &mut self,
        launch: &Launch,
        gpus: &[String],
    ) -> io::Result<Option<(Record, Channel)>> {
        self.containerizer.restore_scope()?;
        let nodes = self.care.inventory.nodes(gpus).map_err(io::Error::other)?;
        let driver = self.care.inventory.driver();
        let plan = self.containerizer.plan(&Request { launch, gpus, nodes: &nodes, driver });
        let image = ImagePull::new(&self.images, launch);
        let record = Record { report: launch.report(gpus.to_vec()), cgroups: plan.cgroups.clone() };
        let dir = self.storage.dir(AttemptDir::Live, launch.id);
        fs_err::create_dir(&dir)?;
        crash_point::reach("launch:directory-made");
        self.storage.write_record(&record)?;
        crash_point::reach("launch:record-written");
        // First the socket, because it is what keeps the claims from looking stale.
        let listener = UnixListener::bind(OpenDir::open(&dir)?.socket())?;
        if !self.claim_for(&record)? {
            return Ok(None);
        }
        crash_point::reach("launch:gpus-claimed");
        let brief = ExecutorConfig {
            attempt: launch.id,
            gpus: gpus.to_vec(),
            plan,
            image,
            checks_user: launch.checks_user,
            time_limit: launch.spec.time_limit,
            grace: launch.spec.grace,
            output_cap: self.output_cap,
            expects_reader: launch.spec.expects_reader,
            ends_with_agent: self.tasks_end_with_agent,
        };
        brief.write(&dir)?;
        crash_point::reach("launch:brief-written");
        let tether = self.spawn(&dir, listener, &brief)?;
        crash_point::reach("launch:executor-started");
        Ok(Some((record, tether)))
    }

    /// For an executor that is gone and never read its brief, as when its spawner was killed. Says
    /// whether there is a new one. Each attempt gets one such chance.
    pub fn start_again(&mut self, attempt: AttemptId) -> io::Result<bool> {
        let dir = self.storage.dir(AttemptDir::Live, attempt);
        let Some(live) = self.live.get(&attempt).filter(|live| live.may_start_again) else {
            return Ok(false);
        };
        let Some(brief) = if_present(ExecutorConfig::read(&dir))? else { return Ok(false) };
        let (kill, record) = (live.kill, self.storage.read_record(attempt)?);
        fs_err::remove_file(dir.join(spool::SOCKET))?;
        let listener = UnixListener::bind(OpenDir::open(&dir)?.socket())?;
        // With no listener, its claims have looked stale.
        if !self.claim_for(&record)? {
            return Ok(false);
        }
        self.containerizer.restore_scope()?;
        let tether = self.spawn(&dir, listener, &brief)?;
        self.attach(record, Some(tether)).may_start_again = false;
        kill.into_iter().for_each(|kill| self.kill(attempt, kill));
        Ok(true)
    }

    fn spawn(
        &mut self,
        dir: &Path,
        listener: UnixListener,
        brief: &ExecutorConfig,
    ) -> io::Result<Channel> {
        // Here, because an executor that cannot make its log could not say so.
        fs_err::File::create(dir.join(spool::LOG))?;
        let spawner =
            if brief.image.is_some() { &mut self.image_spawner } else { &mut self.spawner };
        let tether = spawner.start_executor(dir, listener, &self.containerizer.executor_homes());
        tether.map_err(|error| io::Error::other(format!("cannot start an executor: {error}")))
    }
}
