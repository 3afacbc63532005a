//! Stands where a node has its keeper. It runs one GPU's MPS daemon, and has each run's supervisor hold the descriptors
//! of that run's processes.

use std::{collections::BTreeSet, sync::Mutex};

use async_trait::async_trait;
use gpushare_node::keeper::{
    client::KeeperClient,
    gpu::GpuDaemons,
    protocol::{DaemonRequest, DaemonStatus},
};
use tokio::sync::watch;

use super::runs::Runs;
use crate::{processes, protocol::FromDaemon};

pub struct RunsKeeper {
    daemons: Mutex<GpuDaemons>,
    /// The clients that MPS had logged by the last request.
    connected: Mutex<BTreeSet<u32>>,
    runs: watch::Sender<Runs>,
}

impl RunsKeeper {
    pub fn new(daemons: GpuDaemons, runs: watch::Sender<Runs>) -> Self {
        Self { daemons: Mutex::new(daemons), connected: Mutex::default(), runs }
    }

    pub fn stop(&self) {
        self.daemons.lock().unwrap().stop();
    }
}

#[async_trait]
impl KeeperClient for RunsKeeper {
    async fn send(&self, request: &DaemonRequest) -> anyhow::Result<DaemonStatus> {
        let status = {
            let mut daemons = self.daemons.lock().unwrap();
            daemons.restart_unreachable();
            daemons.handle(&DaemonRequest { extra_daemons: None, ..request.clone() })
        };
        let before =
            std::mem::replace(&mut *self.connected.lock().unwrap(), status.connected.iter().copied().collect());
        let new = request.clients.iter().chain(status.connected.iter().filter(|pid| !before.contains(pid)));
        let lineages: Vec<(u32, Vec<u32>)> = new.map(|pid| (*pid, processes::ancestors(*pid).collect())).collect();

        let runs = self.runs.borrow();
        let on_gpu = runs.on(&request.gpu);
        let nearest = |ancestors: &[u32]| ancestors.iter().copied().find(|id| runs.all.iter().any(|run| run.id == *id));
        for run in on_gpu.clone() {
            let own = lineages.iter().filter(|(_, ancestors)| nearest(ancestors) == Some(run.id));
            let clients: Vec<_> = own.map(|(pid, _)| *pid).collect();
            let is_held = |pid: &u32| run.holding.held.contains(pid) || run.holding.draining.contains(pid);
            let stopped: Vec<_> = request.stopped.iter().copied().filter(is_held).collect();
            if !clients.is_empty() || !stopped.is_empty() {
                run.send(FromDaemon::Hold { clients, stopped });
            }
        }
        Ok(DaemonStatus {
            held: on_gpu.clone().flat_map(|run| run.holding.held.clone()).collect(),
            draining: on_gpu.clone().flat_map(|run| run.holding.draining.clone()).collect(),
            unprotected: on_gpu.clone().find_map(|run| run.holding.refused.clone()),
            // This tells the monitor that no run can be moved to another daemon.
            extra_daemons: None,
            ..status
        })
    }
}
