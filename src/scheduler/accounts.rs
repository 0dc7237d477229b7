//! Each change to a task, entered with its job, its queues and its agent alike.

use std::collections::BTreeSet;

use super::{Placed, Scheduler, Spots, job::Job, tree::Tree};
use crate::model::{JobId, TaskId};

impl Tree {
    pub(super) fn note_ending(&mut self, job: &Job, index: u32, placed: &Placed, is_live: bool) {
        let Some(end) = job.end_from(placed.since) else { return };
        let entry = (end, TaskId { job: job.id, index });
        self.edit_accounts(job, |account| set_member(&mut account.endings, entry, is_live));
    }
}

fn set_member<T: Ord>(set: &mut BTreeSet<T>, item: T, is_member: bool) {
    _ = if is_member { set.insert(item) } else { set.remove(&item) };
}

impl Scheduler {
    /// Keeps the queues' accounts and lines in step with whatever `change` does.
    pub(super) fn edit_job<T>(
        &mut self,
        id: JobId,
        change: impl FnOnce(&mut Job) -> T,
    ) -> Option<T> {
        let job = self.jobs.get_mut(&id)?;
        let (before, result, after) = (job.counts(), change(job), job.counts());
        if before != after {
            let more = |after: u32, before: u32| i64::from(after) - i64::from(before);
            self.tree.charge(job, more(after.0, before.0), more(after.1, before.1));
        }
        self.tree.follow(job);
        Some(result)
    }

    /// For a task that was placed before this scheduler began, or by another.
    pub fn occupy(&mut self, task: TaskId, placed: Placed) {
        self.edit_job(task.job, |job| {
            job.ready.remove(&task.index);
            job.placed.insert(task.index, placed.clone());
        });
        let Some(job) = self.jobs.get(&task.job) else { return };
        self.tree.note_ending(job, task.index, &placed, true);
        self.nodes.edit(&placed.agent, |node| {
            node.tasks.insert(task);
            node.ports.extend(&placed.ports);
            node.last_port = placed.ports.last().copied().unwrap_or(node.last_port);
            node.offer.charge(&mut node.load, job, &placed);
        });
    }

    /// Its attempt has ended.
    pub fn release(&mut self, task: TaskId) {
        self.set_outlook(task, false, true);
        let Some(Some(placed)) = self.edit_job(task.job, |job| job.placed.remove(&task.index))
        else {
            return;
        };
        let job = &self.jobs[&task.job];
        self.tree.note_ending(job, task.index, &placed, false);
        self.nodes.edit(&placed.agent, |node| {
            node.tasks.remove(&task);
            placed.ports.iter().for_each(|port| _ = node.ports.remove(port));
            node.offer.discharge(&mut node.load, job, &placed);
        });
    }

    /// The room of one that has been told to stop can be promised with no eviction, but only while
    /// its agent can be reached.
    pub fn set_outlook(&mut self, task: TaskId, is_stopping: bool, is_in_reach: bool) {
        self.edit_job(task.job, |job| set_member(&mut job.out_of_reach, task.index, !is_in_reach));
        self.set_leaving(task, is_stopping && is_in_reach);
    }

    pub(super) fn set_leaving(&mut self, task: TaskId, is_leaving: bool) -> Option<()> {
        let agent = self.edit_job(task.job, |job| {
            let agent = job.placed.get(&task.index)?.agent.clone();
            set_member(&mut job.leaving, task.index, is_leaving);
            Some(agent)
        })??;
        set_member(&mut self.nodes.get_mut(&agent)?.leaving, task, is_leaving);
        Some(())
    }

    pub(super) fn promise(&mut self, id: JobId, spots: Spots) {
        self.edit_job(id, |job| job.promised += job.shape().together);
        for (name, count) in &spots {
            if let Some(node) = self.nodes.get_mut(name) {
                *node.promised.entry(id).or_default() += count;
            }
        }
        self.promises.push((id, spots));
    }

    /// For a promise that has been taken off the list.
    pub(super) fn forget_promise(&mut self, id: JobId, spots: &Spots) {
        self.edit_job(id, |job| job.promised -= job.shape().together);
        for (name, count) in spots {
            let Some(node) = self.nodes.get_mut(name) else { continue };
            match node.promised.get_mut(&id) {
                Some(promised) if *promised > *count => *promised -= count,
                _ => _ = node.promised.remove(&id),
            }
        }
    }

    pub(super) fn break_promises_to(&mut self, id: JobId) {
        if self.has_promised_room(id) {
            let broken: Vec<_> = self.promises.extract_if(.., |(to, _)| *to == id).collect();
            broken.iter().for_each(|(_, spots)| self.forget_promise(id, spots));
        }
    }
}
