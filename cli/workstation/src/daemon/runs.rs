//! What the daemon knows: its runs, and the status of each GPU that has a monitor.

use std::collections::BTreeMap;

use gpushare_node::{
    allocation::AllocationId,
    gpu::GpuInfo,
    monitor::{ContainerUsage, GpuStatus},
};
use tokio::sync::mpsc::UnboundedSender;

use super::booking;
use crate::protocol::{FromDaemon, Holding, Join};

#[derive(Default)]
pub struct Runs {
    /// In the order of their arrival.
    pub all: Vec<Run>,
    /// By UUID.
    pub statuses: BTreeMap<String, GpuStatus>,
}

pub struct Run {
    /// Its supervisor's PID.
    pub id: u32,
    pub join: Join,
    pub stage: Stage,
    pub holding: Holding,
    pub compute_limit: Option<u32>,
    pub outbox: UnboundedSender<FromDaemon>,
}

#[derive(Clone, PartialEq)]
pub enum Stage {
    /// With why, once that is known.
    Waiting(String),
    /// With its GPU's UUID.
    Booked(String),
    /// Its processes have exited, and their memory may still be held.
    Over(String),
}

impl Run {
    pub fn allocation_id(&self) -> AllocationId {
        AllocationId { workload: self.id.to_string(), container: String::new() }
    }

    /// Whether it waits for room that this GPU could give.
    pub fn waits_for(&self, gpu: &GpuInfo) -> bool {
        let settings = &self.join.settings;
        matches!(self.stage, Stage::Waiting(_))
            && settings.wait
            && booking::is_selected(settings.gpu.as_deref(), gpu)
            && settings.gib().unwrap_or(1) <= gpu.shareable_gib()
    }

    /// Whether its supervisor may hold the memory of processes that have exited.
    pub fn holds_dead_memory(&self) -> bool {
        !self.holding.draining.is_empty() || (matches!(self.stage, Stage::Over(_)) && !self.holding.held.is_empty())
    }

    pub fn send(&self, message: FromDaemon) {
        // This fails if the supervisor has gone.
        let _ = self.outbox.send(message);
    }
}

impl Runs {
    pub fn get_mut(&mut self, id: u32) -> Option<&mut Run> {
        self.all.iter_mut().find(|run| run.id == id)
    }

    pub fn booked_on<'a>(&'a self, gpu: &'a str) -> impl Iterator<Item = &'a Run> + Clone {
        self.all.iter().filter(move |run| matches!(&run.stage, Stage::Booked(own) if own == gpu))
    }

    /// Also those that are over.
    pub fn on<'a>(&'a self, gpu: &'a str) -> impl Iterator<Item = &'a Run> + Clone {
        self.all.iter().filter(move |run| matches!(&run.stage, Stage::Booked(own) | Stage::Over(own) if own == gpu))
    }

    pub fn usage(&self, gpu: &str, run: &Run) -> ContainerUsage {
        self.statuses.get(gpu).and_then(|status| status.usage.get(&run.allocation_id())).copied().unwrap_or_default()
    }
}
