//! The interface between the agent's state machine and the host that it runs on.

use std::time::Duration;

use uuid::Uuid;

use crate::{
    gpu::nvml::SampleScope,
    model::{AgentMessage, AttemptId, BusyGpus, Kill, Launch, Time, Update},
};

/// No method may block. One that has slow work to do only begins it, and a [`Completion`] follows.
///
/// Completions can come late and in any order, and the agent can be killed at any point of the
/// work. So where one step must precede another, the state machine waits for the first's completion.
pub trait Host {
    /// Sends a message to the master, or drops it if there is no session.
    fn send(&mut self, message: AgentMessage);

    /// The UUID and the time for an update that the agent itself makes.
    fn new_update_stamp(&mut self) -> (Uuid, Time);

    /// The GPUs that cannot be granted, or shared further, as last seen. `unheld` lists those that
    /// no attempt of this agent holds.
    fn withheld_gpus(&mut self, unheld: &[String]) -> BusyGpus;

    /// Asks for fresh readings of the GPUs, and completes with [`Completion::GpusSampled`]. Returns
    /// false if there are none to be had, so that no completion will come.
    fn request_gpu_sample(&mut self, scope: SampleScope) -> bool;

    /// Completes with [`Completion::ClusterIdStored`].
    fn store_cluster_id(&mut self, cluster_id: &str);

    /// Records the attempt, claims its GPUs and starts its executor. Completes with
    /// [`Completion::Started`], which comes before any update of the attempt.
    fn start(&mut self, launch: &Launch, gpus: &[String]);

    /// Makes an unfinished `start` fail with [`StartError::Cancelled`], unless it is too late.
    fn cancel_start(&mut self, attempt: AttemptId);

    /// Passes a kill to the executor. It would be lost before `start` has completed.
    fn kill(&mut self, attempt: AttemptId, kill: Kill);

    /// Passes a new time limit to the executor, in the same way.
    fn set_time_limit(&mut self, attempt: AttemptId, limit: Duration);

    /// Stores a last update that no executor wrote. Completes with [`Completion::EndRecorded`].
    fn record_end(&mut self, update: &Update);

    /// Removes the attempt's cgroups, and then its claims. Completes with [`Completion::TornDown`].
    fn tear_down(&mut self, attempt: AttemptId);

    /// Lets the executor exit, and keeps the attempt's updates and output until they expire. There
    /// is no completion: if this is cut short, the next agent reports the attempt's end again.
    fn archive(&mut self, last: &Update);

    /// Tests whether tasks could be launched. Completes with [`Completion::SelfTested`].
    fn self_test(&mut self);

    /// Reads the updates of an archived attempt. Completes with [`Completion::Recalled`].
    fn recall(&mut self, attempt: AttemptId);
}

/// The result of work that a [`Host`] was asked to begin.
#[derive(Debug)]
pub enum Completion {
    GpusSampled(SampleScope),
    ClusterIdStored(String),
    Started(AttemptId, Result<(), StartError>),
    EndRecorded(AttemptId),
    TornDown(AttemptId),
    /// The error says what is wrong with the host.
    SelfTested(Result<(), String>),
    /// The updates are missing if they could not be read.
    Recalled(AttemptId, Vec<Update>),
}

/// Why no executor was started. Nothing of the attempt is left on the host.
#[derive(Debug)]
pub enum StartError {
    /// Another agent on the host has claimed one of the GPUs.
    GpuTaken,
    Cancelled,
    /// The host is at fault, and would fail any other task too.
    HostFault(String),
    /// The task cannot run on this host, though others can.
    Refused(String),
}
