//! The steps of a launch, in an order that a crash between any two of them cannot harm.

use std::{io, os::unix::net::UnixListener};

use super::{
    host::RealHost,
    storage::{Record, Shelf},
};
use crate::{
    containerizer::{Channel, Request},
    image::Errand,
    model::Launch,
    os::crash_point,
    spool::{Brief, Pinned},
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
        let image = launch.spec.image.clone().map(|image| Errand {
            config: self.images.clone(),
            image,
            user: launch.user.clone(),
        });
        let record = Record { report: launch.report(gpus.to_vec()), cgroups: plan.cgroups.clone() };
        let dir = self.storage.dir(Shelf::Live, launch.id);
        fs_err::create_dir(&dir)?;
        crash_point::reach("launch:directory-made");
        self.storage.write_record(&record)?;
        crash_point::reach("launch:record-written");
        // First the socket, because it is what keeps the claims from looking stale.
        let listener = UnixListener::bind(Pinned::open(&dir)?.socket())?;
        if !self.claim_for(&record)? {
            return Ok(None);
        }
        crash_point::reach("launch:gpus-claimed");
        let brief = Brief {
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
        let homes = self.containerizer.executor_homes();
        let spawner =
            if brief.image.is_some() { &mut self.image_spawner } else { &mut self.spawner };
        let tether = spawner.start_executor(&dir, listener, &homes);
        let tether = tether
            .map_err(|error| io::Error::other(format!("cannot start an executor: {error}")))?;
        crash_point::reach("launch:executor-started");
        Ok(Some((record, tether)))
    }
}
