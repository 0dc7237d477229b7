//! Chooses the nodes of a step, and the GPUs of its ranks, within its job's.

use std::{env, time::Duration};

use anyhow::{Result, ensure};

use crate::{
    cli::{attach::step::MAX_RANKS, output::print::say},
    slurm::{
        allocation::Allocation,
        hostlist,
        job_options::JobOptions,
        layout::Request,
        slots::{self, Kind, Slots},
        values::Gpus,
        variables::Variables,
    },
};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The part of a step that is on one node.
pub struct Part {
    /// Its index in the job.
    pub node: usize,
    pub ranks: u32,
    /// By their indexes in the task. `None` for all of them, which other steps may use too.
    pub gpus: Option<Vec<u32>>,
}

struct Room {
    node: usize,
    cpus: Vec<u32>,
    gpus: Vec<u32>,
}

pub struct Needs {
    pub request: Request,
    /// The nodes that `--nodelist` and `--exclude` leave.
    candidates: Vec<usize>,
    nodes: u32,
    ranks: u32,
    overlaps: bool,
}

impl Needs {
    /// `added` are the job's variables, if this process does not have them.
    pub fn of(options: &JobOptions, job: &Allocation, added: &Variables) -> Result<Self> {
        let count_of_job = |name: &str| {
            let text =
                if added.0.is_empty() { env::var(name).ok() } else { added.0.get(name).cloned() };
            text?.parse::<u32>().ok()
        };
        let mut request = Request::of(options)?;
        // The job's own --ntasks-per-gpu has settled its tasks already, and here only binds them.
        let of_job = count_of_job("SLURM_NTASKS_PER_GPU");
        request.ranks_per_gpu =
            request.ranks_per_gpu.or(of_job.filter(|_| request.gpus_per_rank.is_none()));
        let named = options.value("nodelist", hostlist::expand)?;
        for name in named.iter().flatten() {
            let is_of_job = job.nodes.iter().any(|(own, _)| own == name);
            ensure!(
                is_of_job,
                "Requested node configuration is not available: {name} is not in the job"
            );
        }
        let excluded = options.value("exclude", hostlist::expand)?.unwrap_or_default();
        let is_candidate = |name: &String| {
            named.as_ref().is_none_or(|named| named.contains(name)) && !excluded.contains(name)
        };
        let candidates: Vec<usize> =
            (0..job.nodes.len()).filter(|&node| is_candidate(&job.nodes[node].0)).collect();
        let available = candidates.len() as u32;
        ensure!(available > 0, "Requested node configuration is not available");
        let asked = request.nodes.unwrap_or(available);
        ensure!(asked <= available, "Only allocated {available} nodes asked for {asked}");
        // The job's count of tasks holds unless the step says how many go on each node.
        let of_job = count_of_job("SLURM_NTASKS");
        let per_node = request.ranks_per_node.map(|each| each.saturating_mul(asked));
        let ranks = request
            .ranks
            .or(per_node)
            .or(of_job)
            .or(request.rank_count(asked))
            .unwrap_or(asked)
            .max(1);
        ensure!(ranks as usize <= MAX_RANKS, "a step may have {MAX_RANKS} tasks");
        let nodes = asked.min(ranks);
        if let Some(all) = request.gpus.take().filter(|_| request.gpus_per_node.is_none()) {
            let count = all.count.div_ceil(nodes);
            request.gpus_per_node = Some(Gpus { count, ..all });
        }
        if options.has("exclusive")
            && request.gpus_per_node.is_none()
            && request.gpus_per_rank.is_none()
        {
            let count = job.nodes[candidates[0]].1.gpus;
            request.gpus_per_node = (count > 0).then_some(Gpus { model: None, count });
        }
        Ok(Self { request, candidates, nodes, ranks, overlaps: options.has("overlap") })
    }

    fn gpus_per_rank(&self) -> u32 {
        self.request.gpus_per_rank.as_ref().map_or(0, |gpus| gpus.count)
    }

    /// Waits while other steps hold what this one needs. It is this one's until `Slots` is dropped.
    pub async fn place(&self, job: &Allocation) -> Result<(Vec<Part>, Slots)> {
        let whole = |&node: &usize| {
            let share = job.nodes[node].1;
            Room { node, cpus: (0..share.cpus).collect(), gpus: (0..share.gpus).collect() }
        };
        let in_idle_job = self.spread(self.candidates.iter().map(whole).collect());
        let Some(in_idle_job) = in_idle_job else {
            anyhow::bail!(
                "Unable to create step for job {}: More processors or GPUs requested than permitted",
                job.job
            );
        };
        let slots = Slots::new(&job.dir)?;
        if self.overlaps {
            return Ok((in_idle_job.into_iter().map(|(part, _)| part).collect(), slots));
        }
        let mut has_waited = false;
        loop {
            if let Some(parts) = self.try_place(job, &slots)? {
                return Ok((parts, slots));
            } else if !std::mem::replace(&mut has_waited, true) {
                say(format_args!(
                    "srun: Job {} step creation temporarily disabled, retrying (Requested nodes are busy)",
                    job.job
                ));
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    fn try_place(&self, job: &Allocation, slots: &Slots) -> Result<Option<Vec<Part>>> {
        let _turn = slots::take_turn(&job.dir)?;
        let mut rooms = Vec::new();
        for &node in &self.candidates {
            let share = job.nodes[node].1;
            let cpus = slots.free(node, Kind::Cpu, share.cpus)?;
            rooms.push(Room { node, cpus, gpus: slots.free(node, Kind::Gpu, share.gpus)? });
        }
        let Some(parts) = self.spread(rooms) else { return Ok(None) };
        for (part, cpus) in &parts {
            slots.take(part.node, Kind::Cpu, cpus)?;
            slots.take(part.node, Kind::Gpu, part.gpus.as_deref().unwrap_or_default())?;
        }
        Ok(Some(parts.into_iter().map(|(part, _)| part).collect()))
    }

    /// Deals the ranks out evenly to the first nodes that have room. Gives each part with its CPUs.
    fn spread(&self, mut rooms: Vec<Room>) -> Option<Vec<(Part, Vec<u32>)>> {
        let cpus_per_rank = self.request.cpus_per_rank.unwrap_or(1);
        let gpus_per_node = self.request.gpus_per_node.as_ref().map(|gpus| gpus.count);
        let capacity = |room: &Room| {
            let (cpus, gpus) = (room.cpus.len() as u32, room.gpus.len() as u32);
            let by_gpus = gpus.checked_div(self.gpus_per_rank()).unwrap_or(u32::MAX);
            let most = self.request.ranks_per_node.unwrap_or(u32::MAX);
            match cpus / cpus_per_rank {
                _ if gpus_per_node > Some(gpus) => 0,
                1.. if self.request.overcommits => by_gpus.min(most),
                by_cpus => by_cpus.min(by_gpus).min(most),
            }
        };
        rooms.retain(|room| capacity(room) > 0);
        let rooms = rooms.get(..self.nodes as usize)?;
        let mut counts = vec![0; rooms.len()];
        for _ in 0..self.ranks {
            let with_room =
                counts.iter_mut().zip(rooms).filter(|(count, room)| **count < capacity(room));
            *with_room.map(|(count, _)| count).min_by_key(|count| **count)? += 1;
        }
        let part = |(room, ranks): (&Room, u32)| {
            let for_ranks = Some(ranks * self.gpus_per_rank()).filter(|&count| count > 0);
            let gpus =
                for_ranks.max(gpus_per_node).map(|count| room.gpus[..count as usize].to_vec());
            let cpus = room.cpus[..self.request.cpus_for(ranks) as usize].to_vec();
            (Part { node: room.node, ranks, gpus }, cpus)
        };
        Some(rooms.iter().zip(counts).map(part).collect())
    }
}
