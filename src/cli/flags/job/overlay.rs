//! Lays one source of flags over another, as the command line over a job file.

use clap::{ArgMatches, FromArgMatches, parser::ValueSource};

use super::flags::JobFlags;
use crate::model::{CPUS, GPUS, MEM, MIG_PREFIX};

impl JobFlags {
    /// Replaces each flag that `matches` gives. `--env` and `--volume` add to the earlier ones.
    pub fn overlay(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let mut given = matches.clone();
        // An absent switch is in the matches as `false`, which must not replace a `true`.
        for id in matches.ids().map(clap::Id::as_str) {
            if matches.value_source(id) == Some(ValueSource::DefaultValue) {
                given.try_clear_id(id).ok();
            }
        }
        let earlier_env = std::mem::take(&mut self.env);
        let mut earlier_volumes = std::mem::take(&mut self.volume);
        self.update_from_arg_matches_mut(&mut given)?;
        earlier_volumes.retain(|earlier| self.volume.iter().all(|v| v.target != earlier.target));
        self.env.splice(..0, earlier_env);
        self.volume.splice(..0, earlier_volumes);
        Ok(())
    }

    /// Drops what `later` says with another flag, as `--resources cpus:2` overrides `cpus: 4`.
    pub fn drop_overridden_by(&mut self, later: &Self) {
        self.nodes = self.nodes.map(|nodes| later.tasks.unwrap_or(nodes));
        self.tasks.take_if(|_| later.nodes.is_some() || later.each.is_some());
        self.items.take_if(|_| later.each.is_some());
        let mut given: Vec<&str> =
            later.resources.iter().flatten().map(|(name, _)| &**name).collect();
        given.extend(later.resource_flags().map(|(name, _)| -> &str { name }));
        let is_gpu = |name: &str| name == GPUS || name.starts_with(MIG_PREFIX);
        let gives_gpus = later.mig.is_some() || given.iter().any(|name| is_gpu(name));
        let is_given = |name: &str| given.contains(&name) || (gives_gpus && is_gpu(name));
        self.cpus.take_if(|_| is_given(CPUS));
        self.mem.take_if(|_| is_given(MEM));
        if gives_gpus {
            self.gpus = None;
            self.gpu_share = None;
            self.mig = None;
        }
        if let Some(resources) = &mut self.resources {
            resources.retain(|(name, _)| !is_given(name));
        }
    }

    pub fn has_gpus_and_share(&self) -> bool {
        self.gpus.is_some() && self.gpu_share.is_some()
    }

    pub fn has_command_or_image(&self) -> bool {
        !self.command.is_empty() || self.image.is_some()
    }
}
