//! Kills processes and containers, and remembers each killed process until it has exited.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::time::timeout;
use tracing::warn;

use crate::{
    allocation::Owner,
    mps::MpsControl,
    process::{Process, ProcessTable},
};

/// MPS stops a client's work in about 20 ms. A client whose descriptors the keeper holds is safe to kill even if MPS
/// does not answer, so it is not waited for any longer than this.
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Killer {
    processes: Arc<dyn ProcessTable>,
    /// Killed, but not yet exited. Counting their memory again would cost their container another process.
    dying: Vec<Box<dyn Process>>,
}

impl Killer {
    pub fn new(processes: Arc<dyn ProcessTable>) -> Self {
        Self { processes, dying: Vec::new() }
    }

    pub fn forget_exited(&mut self) {
        self.dying.retain(|process| !process.has_exited());
    }

    pub fn is_dying(&self, pid: u32) -> bool {
        self.dying.iter().any(|process| process.pid() == pid)
    }

    pub fn kill(&mut self, process: Box<dyn Process>) {
        match process.kill() {
            Ok(()) if !self.is_dying(process.pid()) => self.dying.push(process),
            Err(error) if !process.has_exited() => warn!(pid = process.pid(), "killing a process: {error}"),
            _ => {}
        }
    }

    /// Kills every process of the containers, with or without CUDA. Returns whether any was not dying already.
    pub fn kill_containers(&mut self, containers: &BTreeSet<Owner>) -> bool {
        let before = self.dying.len();
        if !containers.is_empty() {
            for process in self.find(|process| process.owner().is_some_and(|owner| containers.contains(&owner))) {
                self.kill(process);
            }
        }
        self.dying.len() > before
    }

    /// Reads all of the machine's processes.
    pub fn find(&self, wanted: impl Fn(&dyn Process) -> bool) -> Vec<Box<dyn Process>> {
        let pids = self.processes.pids().inspect_err(|error| warn!("listing the processes: {error}"));
        let all = pids.into_iter().flatten().filter_map(|pid| self.processes.open(pid).ok());
        all.filter(|process| wanted(&**process)).collect()
    }

    /// Kills an MPS client without breaking the server's other clients, by having MPS stop its work first.
    /// `protected` says that the keeper holds its descriptors. Returns whether MPS did stop the work.
    pub async fn kill_client(&mut self, process: Box<dyn Process>, mps: &dyn MpsControl, protected: bool) -> bool {
        let pid = process.pid();
        let terminate = timeout(if protected { TERMINATE_TIMEOUT } else { Duration::MAX }, mps.terminate_client(pid));
        let terminated = terminate.await.context("no answer").flatten();
        self.kill(process);
        terminated.inspect_err(|error| warn!(pid, "stopping a client's work: {error:#}")).is_ok()
    }
}
