//! After a fatal GPU error or the end of an MPS server: ends the containers that can no longer compute, so that
//! Kubernetes restarts them, and tells everyone who was on the GPU.

use std::{collections::BTreeSet, mem, time::Instant};

use gpushare_api::node::Health;
use tracing::info;

use super::{Monitor, fault::Answer, usage::Tenancy};
use crate::{
    gpu::mps::NoDaemon,
    keeper::protocol::Report,
    process::{Origin, Process},
    state::Holding,
};

impl Monitor {
    /// Returns whether the health check may run.
    pub(super) async fn recover(
        &mut self,
        tenancies: &[Tenancy<'_>],
        keeper: &Result<Report, String>,
        fresh: bool,
    ) -> bool {
        let healthy = self.vitals.health == Health::Healthy;
        let answer = if fresh || !healthy || self.detector.wants_answer(keeper, Instant::now()) {
            match self.control.server().await {
                Ok(server) => Answer::Server(server),
                Err(error) if error.is::<NoDaemon>() => Answer::NoDaemon,
                Err(error) => Answer::Failed(format!("{error:#}")),
            }
        } else {
            Answer::NotAsked
        };
        let finding = self.detector.assess(tenancies, keeper, answer, Instant::now());

        self.gpu.mps = finding.mps;
        self.end_containers(&finding.doomed, finding.bereft, tenancies);
        if let Some(cause) = &finding.cause {
            let holdings = tenancies.iter().map(|tenancy| tenancy.holding);
            self.tell_of_fault(cause, &holdings.filter(|h| finding.affected.contains(&h.key())).collect::<Vec<_>>());
        }
        let starting = self.vitals.health == Health::Starting && matches!(keeper, Ok(Report { failure: None, .. }));
        match finding.cause.or(finding.down) {
            Some(why) if !starting => {
                self.gpu.broken |= finding.broken;
                self.vitals.faulted(why, Instant::now());
            }
            Some(_) => {}
            // Until the stranded are gone, a passed check would call their pods ready.
            None => return healthy || !self.detector.has_suspects(),
        }
        false
    }

    /// Ends these containers, and the whole of each other share container that has one of these processes: its main
    /// process might outlive a broken worker and never be restarted. Any other client of the server is ended alone.
    fn end_containers(&mut self, pids: &BTreeSet<u32>, mut containers: BTreeSet<Origin>, tenancies: &[Tenancy]) {
        for process in pids.iter().filter_map(|pid| Process::open(*pid).ok()) {
            match process.origin().filter(|origin| tenancies.iter().any(|t| t.holding.pod_uid == origin.pod_uid)) {
                Some(origin) => containers.extend([origin]),
                None => self.enforcer.kill(process),
            }
        }
        for container in containers {
            info!(pod_uid = container.pod_uid, "ending a container that has lost MPS");
            self.enforcer.kill_all(&container);
        }
    }

    /// MPS's log is apt to name an innocent client, so no one is blamed.
    fn tell_of_fault(&mut self, cause: &str, affected: &[&Holding]) {
        if affected.is_empty() || mem::replace(&mut self.fault_told, true) {
            return;
        }
        self.gpu.faults += 1;
        let message = format!(
            "On {} {cause}, which breaks every CUDA process on it. Their containers are ended, to restart as their \
             pods' policy says.",
            self.gpu.title()
        );
        self.events.warn_all(affected, "GpuFault", &message);
    }

    pub(super) fn announce_health(&mut self, before: Health) {
        let title = self.gpu.title();
        let why = self.gpu.message.as_deref().unwrap_or_default();
        info!(gpu = self.gpu.card.uuid, health = ?self.gpu.health, "{why}");
        if self.gpu.health == Health::Failed {
            self.gpu.faults += 1;
            let holdings: Vec<_> = self.plugin.state.borrow().holdings_on(&self.gpu.card.uuid).cloned().collect();
            let message = format!("{title} is out of service: {why}.");
            self.events.warn_all(&holdings.iter().collect::<Vec<_>>(), "GpuFailed", &message);
        } else if self.gpu.health == Health::Healthy && (mem::take(&mut self.fault_told) || before == Health::Failed) {
            self.events.tell_node("GpuRecovered", format!("{title} is in service again."));
        }
    }
}
