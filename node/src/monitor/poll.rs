//! One poll of one GPU: gathers what NVML, the keeper and MPS report, calls the modules that decide, and acts.

use std::{collections::BTreeSet, mem};

use anyhow::Context;
use gpushare_api::gpu::{Health, Mode, MpsState};
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::{
    backends::Backends,
    fault::{FaultDetector, KeeperResult, ServerQuery},
    frontend::{Frontend, GpuEvent, GpuStatus, KillProtection},
    health::HealthTracker,
    killer::Killer,
    memory_cap::{KillContext, MemoryCap},
    orphans::OrphanTracker,
    recovery,
    sampler::Sampler,
    start_gate::StartConditions,
    usage::{self, Container, OwnedProcess},
};
use crate::{
    gpu::GpuInfo,
    keeper::protocol::{DaemonRequest, DaemonStatus},
    mps::{NEARLY_ALL_CONTEXTS, NoDaemon},
    nvml::GpuSample,
};

pub struct Monitor {
    backends: Backends,
    frontend: Box<dyn Frontend>,
    hold_seconds: u64,
    status: GpuStatus,
    sampler: Sampler,
    killer: Killer,
    orphans: OrphanTracker,
    memory_cap: MemoryCap,
    faults: FaultDetector,
    /// The current fault's event has been sent.
    fault_reported: bool,
    health: HealthTracker,
    /// The health check, while one runs. Replacing the set cancels it.
    running_check: JoinSet<anyhow::Result<()>>,
}

impl Monitor {
    pub fn new(info: GpuInfo, hold_seconds: u64, backends: Backends, mut frontend: Box<dyn Frontend>) -> Self {
        let status = GpuStatus { info, ..GpuStatus::default() };
        frontend.publish(&status);
        Self {
            sampler: Sampler::new(backends.nvml.clone()),
            killer: Killer::new(backends.processes.clone()),
            orphans: OrphanTracker::default(),
            memory_cap: MemoryCap::default(),
            faults: FaultDetector::default(),
            fault_reported: false,
            health: HealthTracker::new(backends.now()),
            running_check: JoinSet::new(),
            backends,
            frontend,
            hold_seconds,
            status,
        }
    }

    pub fn is_recovering(&self) -> bool {
        matches!(self.health.health, Health::Starting | Health::Faulted)
    }

    pub fn on_xid(&mut self, xid: u64) {
        warn!(gpu = self.status.info.uuid, xid, "the driver reported an error");
        self.health.on_xid(xid, self.backends.now());
    }

    /// `starting` has the mode of each container that waits to start. Returns `None` if NVML gave no usable sample.
    pub async fn poll(&mut self, starting: &[Mode]) -> Option<StartConditions> {
        let mut conditions = self.sample_and_act(starting).await?;
        self.publish();
        if self.health.health != Health::Healthy {
            conditions.unhealthy = self.health.message.clone().or(Some("it has not been checked yet".into()));
        }
        Some(conditions)
    }

    async fn sample_and_act(&mut self, starting: &[Mode]) -> Option<StartConditions> {
        let allocations = self.frontend.allocations();
        if allocations.is_empty() && self.frontend.is_managed_elsewhere() {
            self.status.first_check_done = true;
            return Some(StartConditions::default());
        }
        let sample = match self.sampler.sample(&mut self.status.info).await {
            Ok(sample) => sample?,
            Err(why) => {
                self.health.on_unusable(why, self.backends.now());
                self.running_check = JoinSet::new();
                return Some(StartConditions::default());
            }
        };
        let keeper = self.query_keeper(&sample).await;
        let daemon = keeper.clone().unwrap_or_default();
        let living = self.living_processes(&sample, &daemon.draining);
        let draining = keeper.as_ref().ok().map(|status| &status.draining[..]);
        let orphans = self.orphans.update(&sample.processes, &living, draining, self.backends.now());
        let containers = usage::by_container(&allocations, &living, &orphans);

        (self.status.used_mib, self.status.utilization_percent) = (sample.used_mib, sample.utilization_percent);
        self.status.usage = usage::summarize(&containers, &self.status.usage);
        self.status.kill_protection = Some(kill_protection(&keeper, self.hold_seconds));
        self.enforce_memory_cap(&containers, &daemon).await;

        let whole_is_starting = starting.contains(&Mode::Whole);
        if whole_is_starting || allocations.iter().any(|allocation| allocation.mode() == Mode::Whole) {
            self.yield_whole_gpu(whole_is_starting).await;
        } else {
            self.health.on_not_held_whole(self.backends.now());
            if self.status.info.whole_only || self.handle_faults(&containers, &keeper, !starting.is_empty()).await {
                self.advance_health_check(&containers);
            } else {
                // The check is an MPS client too, and would keep the server in FAULT.
                self.running_check = JoinSet::new();
            }
        }
        Some(StartConditions {
            unhealthy: None,
            releasing: if starting.is_empty() { BTreeSet::new() } else { self.releasing(&sample, &living, &daemon) },
            all_shares_fit: usage::all_shares_fit(&containers, sample.free_mib),
        })
    }

    fn keeper_request(&self) -> DaemonRequest {
        DaemonRequest { gpu: self.status.info.uuid.clone(), hold_seconds: self.hold_seconds, ..Default::default() }
    }

    /// Also has the keeper restart MPS if that seems hung, unless it has clients, which may still be working.
    async fn query_keeper(&mut self, sample: &GpuSample) -> KeeperResult {
        let has_clients = sample.processes.iter().any(|process| process.through_mps);
        let restart = !has_clients && self.health.take_restart(self.backends.now());
        let status = self.backends.keeper.send(&DaemonRequest { restart, ..self.keeper_request() }).await;
        status.map_err(|error| format!("the node's keeper pod is not running ({error:#})"))
    }

    /// The sample's processes that are alive and in a container. NVML lists a `draining` client under its old PID,
    /// which an unrelated process may have by now.
    fn living_processes(&mut self, sample: &GpuSample, draining: &[u32]) -> Vec<OwnedProcess> {
        self.killer.forget_exited();
        let candidates = sample.processes.iter().filter(|p| !draining.contains(&p.pid) && !self.killer.is_dying(p.pid));
        let owner = |pid| self.backends.processes.open(pid).ok()?.owner();
        candidates.filter_map(|p| Some(OwnedProcess { process: p.clone(), owner: owner(p.pid)? })).collect()
    }

    async fn enforce_memory_cap(&mut self, containers: &[Container<'_>], daemon: &DaemonStatus) {
        let context = KillContext {
            keeper_request: self.keeper_request(),
            protected: if self.hold_seconds > 0 { &daemon.held } else { &[] },
            backends: &self.backends,
            killer: &mut self.killer,
        };
        for event in self.memory_cap.enforce(containers, context).await {
            let kills = match &event {
                GpuEvent::ProcessesKilled { container, killed, .. } => Some((container, *killed)),
                GpuEvent::ContainerKilled { container, .. } => Some((container, 1)),
                _ => None,
            };
            if let Some((container, kills)) = kills {
                self.status.usage.entry(container.clone()).or_default().kills += kills;
            }
            self.frontend.record(&self.status.info, event);
        }
    }

    /// A container that has the whole GPU has it to itself: no MPS server and no health check run beside it.
    async fn yield_whole_gpu(&mut self, is_starting: bool) {
        (self.running_check, self.faults) = (JoinSet::new(), FaultDetector::default());
        self.status.first_check_done = true;
        self.health.on_held_whole(self.backends.now());
        if is_starting && let Err(error) = self.backends.mps.shutdown_server().await {
            warn!(gpu = self.status.info.uuid, "stopping the idle MPS server: {error:#}");
        }
    }

    /// Detects a fault and recovers from it. Returns whether the health check may run.
    async fn handle_faults(&mut self, containers: &[Container<'_>], keeper: &KeeperResult, force_query: bool) -> bool {
        let healthy = self.health.health == Health::Healthy;
        let query = if force_query || !healthy || self.faults.needs_query(keeper, self.backends.now()) {
            match self.backends.mps.server().await {
                Ok(server) => ServerQuery::Answered(server),
                Err(error) if error.is::<NoDaemon>() => ServerQuery::NoDaemon,
                Err(error) => ServerQuery::Failed(format!("{error:#}")),
            }
        } else {
            ServerQuery::Skipped
        };
        let diagnosis = self.faults.diagnose(containers, keeper, query, self.backends.now());

        self.status.mps = diagnosis.mps;
        recovery::kill_broken(&diagnosis, containers, &*self.backends.processes, &mut self.killer);
        // MPS's log often names an innocent client, so the event blames no one.
        let affected: Vec<_> =
            containers.iter().map(Container::id).filter(|id| diagnosis.affected.contains(id)).collect();
        if let Some(cause) = diagnosis.cause.clone()
            && !affected.is_empty()
            && !mem::replace(&mut self.fault_reported, true)
        {
            self.status.faults += 1;
            self.frontend.record(&self.status.info, GpuEvent::Fault { cause, affected });
        }

        let Some(why) = diagnosis.cause.or(diagnosis.unavailable) else {
            // While a client may have lost its server, a passed check would make its container look ready.
            return healthy || !self.faults.has_suspects();
        };
        let is_first_start =
            self.health.health == Health::Starting && keeper.as_ref().is_ok_and(|s| s.failure.is_none());
        if !is_first_start {
            self.status.broken |= diagnosis.broken;
            self.health.on_mps_fault(why, self.backends.now());
        }
        false
    }

    /// Collects the result of a finished health check, or starts one that is due.
    fn advance_health_check(&mut self, containers: &[Container]) {
        let now = self.backends.now();
        let result = if let Some(finished) = self.running_check.try_join_next() {
            finished.context("the check was cut short").flatten().map_err(|error| format!("{error:#}"))
        } else if !self.running_check.is_empty() || !self.health.is_check_due(containers.is_empty(), now) {
            return;
        } else if containers.iter().flat_map(Container::mps_clients).count() >= NEARLY_ALL_CONTEXTS as usize {
            // The check could take a container's last context, and so many working clients show that the GPU works.
            Ok(())
        } else {
            let check = self.backends.health_check.clone();
            self.running_check.spawn(async move { check.run().await });
            return;
        };
        self.health.on_check(result, now);
        self.status.first_check_done = true;
    }

    /// The processes whose memory will soon be free: those that we killed, dead ones whose descriptors the keeper
    /// holds, and those of workloads that were deleted by force.
    fn releasing(&self, sample: &GpuSample, living: &[OwnedProcess], daemon: &DaemonStatus) -> BTreeSet<u32> {
        // The keeper moves a client from `held` to `draining` a moment after its death.
        let is_alive = |pid| self.backends.processes.open(pid).is_ok_and(|process| !process.has_exited());
        let has_died = |pid| daemon.draining.contains(&pid) || (daemon.held.contains(&pid) && !is_alive(pid));
        let deleted = living.iter().filter(|owned| !self.frontend.is_active(&owned.owner.workload));
        let listed = sample.processes.iter().map(|process| process.pid);
        listed
            .filter(|pid| has_died(*pid) || self.killer.is_dying(*pid))
            .chain(deleted.map(|d| d.process.pid))
            .collect()
    }

    fn publish(&mut self) {
        let status = &mut self.status;
        let before = mem::replace(&mut status.health, self.health.health);
        (status.message, status.has_passed_check) = (self.health.message.clone(), self.health.has_passed_check);
        match status.health {
            Health::Failed => (status.first_check_done, status.broken, status.mps) = (true, true, MpsState::Down),
            Health::Healthy => status.broken = false,
            Health::Starting | Health::Faulted => {}
        }
        if status.health != before {
            let reason = status.message.clone().unwrap_or_default();
            info!(gpu = status.info.uuid, health = ?status.health, "{reason}");
            if status.health == Health::Failed {
                status.faults += 1;
                self.frontend.record(&status.info, GpuEvent::Failed { reason });
            } else if status.health == Health::Healthy
                && (mem::take(&mut self.fault_reported) || before == Health::Failed)
            {
                self.frontend.record(&status.info, GpuEvent::Recovered);
            }
        }
        self.frontend.publish(status);
    }
}

fn kill_protection(keeper: &KeeperResult, hold_seconds: u64) -> KillProtection {
    match keeper {
        _ if hold_seconds == 0 => KillProtection::TurnedOff,
        Err(why) => KillProtection::NoKeeper(why.clone()),
        Ok(DaemonStatus { unprotected: Some(why), .. }) => KillProtection::CannotCopyDescriptors(why.clone()),
        Ok(_) => KillProtection::Holding { seconds: hold_seconds },
    }
}
