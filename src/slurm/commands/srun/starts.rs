//! What each rank of a step is started with: its variables, its GPUs and its files.

use std::{
    env,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::placement::Part;
use crate::{
    model::OsText,
    rpc::pb,
    slurm::{
        allocation::{Allocation, RANK_VARIABLE},
        commands::rank::Launch,
        file_pattern::Files,
        hostlist,
        job_options::JobOptions,
        layout::Request,
        translation,
        variables::{self, Variables},
    },
};

type Place = (usize, u32);

pub struct Starts<'a> {
    pub options: &'a JobOptions,
    pub job: &'a Allocation,
    pub added: &'a Variables,
    pub id: u64,
    pub request: &'a Request,
    pub parts: &'a [Part],
    pub command: &'a [String],
}

impl Starts<'_> {
    /// Each with the index of its node.
    pub fn for_each_rank(&self) -> Result<Vec<(usize, pb::ExecStart)>> {
        let places = self.places();
        let dir = env::current_dir()?.join(self.options.text("chdir").unwrap_or(""));
        let mut files = self.files(&dir, &places)?.into_iter();
        let (inherited, kept) = self.environment();
        let mut command = vec![env::current_exe()?.into_os_string().into_vec()];
        let words = ["slurm", "rank"].into_iter().chain(self.command.iter().map(String::as_str));
        command.extend(words.map(Vec::from));

        let mut starts = Vec::new();
        for (rank, &(index, local)) in places.iter().enumerate() {
            let part = &self.parts[index];
            let mut own = self.node_variables(index, &places);
            own.set("SLURM_NTASKS SLURM_NPROCS SLURM_STEP_NUM_TASKS", places.len());
            own.set("SLURM_PROCID", rank);
            own.set("SLURM_LOCALID", local);
            let files = files.next().unwrap_or_default();
            let launch = Launch {
                dir: dir.clone(),
                files,
                gpus: self.gpus(part, local),
                kept: kept.clone(),
            };
            own.set(RANK_VARIABLE, serde_json::to_string(&launch)?);
            let environment = inherited.iter().cloned().chain(own.entries()).map(|e| e.0).collect();
            let start =
                pb::ExecStart { command: command.clone(), environment, ..Default::default() };
            starts.push((part.node, start));
        }
        Ok(starts)
    }

    /// For each rank, the index of its part, and its number within that.
    fn places(&self) -> Vec<Place> {
        let of_part =
            |(index, part): (usize, &Part)| (0..part.ranks).map(move |local| (index, local));
        let mut places: Vec<Place> = self.parts.iter().enumerate().flat_map(of_part).collect();
        if self.request.is_cyclic {
            places.sort_by_key(|&(_, local)| local);
        }
        places
    }

    /// The rank's `CUDA_VISIBLE_DEVICES`, unless that is its task's.
    fn gpus(&self, part: &Part, local: u32) -> Option<String> {
        let Request { gpus_per_rank, ranks_per_gpu, is_unbound, .. } = self.request;
        let of_job = || (0..self.job.nodes[part.node].1.gpus).collect();
        let gpus: Vec<u32> = part.gpus.clone().or(ranks_per_gpu.map(|_| of_job()))?;
        let (first, count) = match (gpus_per_rank, ranks_per_gpu) {
            (Some(each), _) if !is_unbound && each.count > 0 => (local * each.count, each.count),
            (_, Some(each)) if !is_unbound => {
                ((local / (*each).max(1)).checked_rem(gpus.len() as u32)?, 1)
            }
            _ => (0, u32::MAX),
        };
        Some(variables::list(gpus.iter().skip(first as usize).take(count as usize)))
    }

    /// The files that each rank opens. If all would open the same, this process does so itself.
    fn files(&self, dir: &Path, places: &[Place]) -> Result<Vec<Files>> {
        let patterns = translation::files(self.options, None)?;
        let nodes = places.iter().map(|&(index, _)| self.parts[index].node);
        let of_rank = |(rank, node)| patterns.of(&self.job.writer(Some(self.id), node, rank));
        let mut files: Vec<Files> = nodes.enumerate().map(of_rank).collect();
        for unseen in files.iter_mut().skip(1).filter(|_| self.options.has("pty")) {
            let null = Some("/dev/null".to_owned());
            *unseen = Files { input: null.clone(), output: null, ..Files::default() };
        }
        if files.iter().all(|other| *other == files[0]) {
            files.iter().take(1).try_for_each(|shared| shared.redirect(dir))?;
            return Ok(Vec::new());
        }
        // Ranks may share a file, so it is emptied before any of them writes.
        for own in files.iter_mut().filter(|own| !own.appends) {
            let paths: Vec<PathBuf> =
                own.output.iter().chain(&own.error).map(|p| dir.join(p)).collect();
            paths
                .iter()
                .filter(|path| path.is_file())
                .try_for_each(|path| fs_err::write(path, ""))?;
            own.appends = true;
        }
        Ok(files)
    }

    /// The variables that go to every rank, and the names of those that each takes from its own task.
    fn environment(&self) -> (Vec<OsText>, Vec<String>) {
        let entry = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            OsText([name.into_vec(), value.into_vec()].join(&b'='))
        };
        let mut all: Vec<OsText> = env::vars_os().map(entry).chain(self.added.entries()).collect();
        variables::export(&mut all, self.options.text("export").unwrap_or("ALL"));
        let name = |entry: &OsText| String::from_utf8_lossy(variables::name_of(entry)).into_owned();
        let kept = all.iter().map(name).collect();
        all.retain(|entry| entry.as_variable().is_some() && !variables::is_of_task(&name(entry)));
        (all, kept)
    }

    fn node_variables(&self, index: usize, places: &[Place]) -> Variables {
        let part = &self.parts[index];
        let (name, share) = &self.job.nodes[part.node];
        let names: Vec<String> =
            self.parts.iter().map(|p| self.job.nodes[p.node].0.clone()).collect();
        let gpus = part.gpus.as_ref().map_or(share.gpus, |gpus| gpus.len() as u32);
        let mut all = Variables::default();
        all.set("SLURM_STEP_ID SLURM_STEPID", self.id);
        all.set("SLURM_STEP_NODELIST", hostlist::compress(&names));
        all.set("SLURM_STEP_NUM_NODES SLURM_NNODES", names.len());
        let counts = variables::counts(self.parts.iter().map(|part| part.ranks));
        all.set("SLURM_STEP_TASKS_PER_NODE SLURM_TASKS_PER_NODE", counts);
        all.set("SLURMD_NODENAME", name);
        all.set("SLURM_NODEID", index);
        let is_exact =
            ["exact", "exclusive", "cpus-per-task"].iter().any(|name| self.options.has(name));
        all.set(
            "SLURM_CPUS_ON_NODE",
            if is_exact && self.added.0.is_empty() {
                self.request.cpus_for(part.ranks)
            } else {
                share.cpus
            },
        );
        all.set(
            "SLURM_GTIDS",
            variables::list((0..places.len()).filter(|&rank| places[rank].0 == index)),
        );
        all.set_some("SLURM_GPUS_ON_NODE", (gpus > 0).then_some(gpus));
        all.set_some("SLURM_CPUS_PER_TASK", self.options.text("cpus-per-task"));
        all.set_some("SLURM_JOB_NAME", self.options.text("job-name"));
        all
    }
}
