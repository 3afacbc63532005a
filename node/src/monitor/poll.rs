//! One poll of one GPU: gathers what NVML, the keeper and MPS report, calls the modules that decide, and acts.

use std::collections::BTreeMap;

use anyhow::Context;
use gpushare_api::gpu::{Health, Mode, MpsState, NEARLY_ALL_CONTEXTS};
use tokio::task::JoinSet;
use tracing::warn;

use super::{
    backends::Backends,
    busy_time::{self, BusyTime},
    clients::ClientTracker,
    contexts,
    cuda_start::{CudaStart, CudaStarts},
    daemons::{DaemonDiagnosis, Daemons},
    external::ExternalMemory,
    fault::{Diagnosis, KeeperResult},
    frontend::{Frontend, GpuEvent},
    health::HealthTracker,
    killer::Killer,
    listed::{Listed, Sorted},
    memory_cap::MemoryCap,
    orphans::OrphanTracker,
    outsiders::Outsiders,
    protection::ProtectionTracker,
    recovery,
    reporter::Reporter,
    safe_kill::KillContext,
    sampler::Sampler,
    separation::Separation,
    snapshot::Snapshot,
    start_gate::StartConditions,
    usage::{self, Container},
};
use crate::{
    gpu::GpuInfo,
    keeper::protocol::DaemonRequest,
    nvml::GpuSample,
    state_dir::{DaemonId, SHARED_DAEMON},
};

type Diagnoses = BTreeMap<DaemonId, DaemonDiagnosis>;

pub struct Monitor {
    backends: Backends,
    hold_seconds: u64,
    report: Reporter,
    sampler: Sampler,
    killer: Killer,
    orphans: OrphanTracker,
    clients: ClientTracker,
    busy_time: BusyTime,
    external: ExternalMemory,
    protection: ProtectionTracker,
    memory_cap: MemoryCap,
    outsiders: Outsiders,
    daemons: Daemons,
    separation: Separation,
    cuda_starts: CudaStarts,
    health: HealthTracker,
    /// The health check, while one runs. Replacing the set cancels it.
    running_check: JoinSet<anyhow::Result<()>>,
}

impl Monitor {
    pub fn new(info: GpuInfo, hold_seconds: u64, backends: Backends, frontend: Box<dyn Frontend>) -> Self {
        Self {
            report: Reporter::new(info, frontend),
            sampler: Sampler::new(backends.nvml.clone()),
            killer: Killer::new(backends.processes.clone()),
            orphans: OrphanTracker::default(),
            clients: ClientTracker::default(),
            busy_time: BusyTime::default(),
            external: ExternalMemory::default(),
            protection: ProtectionTracker::default(),
            memory_cap: MemoryCap::default(),
            outsiders: Outsiders::default(),
            daemons: Daemons::default(),
            separation: Separation::load(&backends),
            cuda_starts: CudaStarts::default(),
            health: HealthTracker::new(backends.now()),
            running_check: JoinSet::new(),
            backends,
            hold_seconds,
        }
    }

    /// Whether containers or processes are likely to be waiting for the next poll.
    pub fn is_awaited(&self) -> bool {
        matches!(self.health.health, Health::Starting | Health::Faulted) || !self.cuda_starts.is_empty()
    }

    pub fn on_xid(&mut self, xid: u64) {
        warn!(gpu = self.report.status.info.uuid, xid, "the driver reported an error");
        self.health.on_xid(xid, self.backends.now());
    }

    /// A later poll answers it.
    pub fn on_cuda_start(&mut self, start: CudaStart) {
        self.cuda_starts.push(start);
    }

    /// `starting` has the mode of each container that waits to start. Returns `None` if NVML gave no usable sample.
    pub async fn poll(&mut self, starting: &[Mode]) -> Option<StartConditions> {
        let mut conditions = self.sample_and_act(starting).await?;
        self.report.publish(&self.health, self.backends.now());
        if self.health.health == Health::Failed {
            self.separation.end_search();
            self.cuda_starts.clear();
        }
        if self.health.health != Health::Healthy {
            conditions.unhealthy = self.health.message.clone().or(Some("it has not been checked yet".into()));
        }
        Some(conditions)
    }

    async fn sample_and_act(&mut self, starting: &[Mode]) -> Option<StartConditions> {
        let allocations = self.report.frontend.allocations();
        if allocations.is_empty() && self.report.frontend.is_managed_elsewhere() {
            self.report.status.first_check_done = true;
            return Some(StartConditions::default());
        }
        let sample = match self.sampler.sample(&mut self.report.status.info).await {
            Ok(sample) => sample?,
            Err(why) => {
                self.health.on_unusable(why, self.backends.now());
                self.running_check = JoinSet::new();
                return Some(StartConditions::default());
            }
        };
        let keeper = self.query_keeper(&sample).await;
        let (daemon, now) = (keeper.clone().unwrap_or_default(), self.backends.now());
        self.killer.forget_exited();
        let listed = Listed {
            sample: &sample,
            keeper: &keeper,
            backends: &self.backends,
            frontend: &*self.report.frontend,
            killer: &self.killer,
        };
        let Sorted { living, orphans, mut releasing, leaving_clients } = listed.sort(&mut self.orphans, &self.clients);
        let containers = usage::by_container(&allocations, &living, &orphans);
        let seen = Snapshot {
            now,
            sample: &sample,
            keeper: &keeper,
            daemon: &daemon,
            containers: &containers,
            releasing: &releasing,
            leaving_clients,
        };

        self.measure(&seen).await;
        self.enforce_limits(&seen).await;
        let whole_is_starting = starting.contains(&Mode::Whole);
        if whole_is_starting || allocations.iter().any(|allocation| allocation.mode() == Mode::Whole) {
            self.yield_whole_gpu(whole_is_starting).await;
        } else {
            self.health.on_not_held_whole(now);
            if self.report.status.info.whole_only || self.run_mps(&seen, !starting.is_empty()).await {
                self.advance_health_check(&containers);
            } else {
                // The check is an MPS client too, and would keep the server in FAULT.
                self.running_check = JoinSet::new();
            }
        }
        // The processes that this poll has killed count too.
        releasing.extend(living.iter().map(|owned| owned.process.pid).filter(|pid| self.killer.is_dying(*pid)));
        let has_room = usage::has_room_to_start(&containers, &sample, &releasing);
        Some(StartConditions { unhealthy: None, releasing, has_room })
    }

    fn keeper_request(&self) -> DaemonRequest {
        let gpu = self.report.status.info.uuid.clone();
        DaemonRequest { gpu, hold_seconds: self.hold_seconds, ..Default::default() }
    }

    /// Also has the keeper restart a daemon that seems hung. That breaks its clients, so it is put off if it has any.
    async fn query_keeper(&mut self, sample: &GpuSample) -> KeeperResult {
        let now = self.backends.now();
        let is_shared = |pid| self.daemons.clients().get(&pid).is_none_or(|daemon| *daemon == SHARED_DAEMON);
        let restart = if sample.processes.iter().any(|process| process.through_mps && is_shared(process.pid)) {
            self.daemons.shared_is_silent() && self.health.take_restart_despite_clients(now)
        } else {
            self.health.take_restart(now)
        };
        let request = DaemonRequest {
            restart,
            restart_extra: self.daemons.take_hung(now),
            extra_daemons: self.separation.wanted_daemons(),
            clients: self.protection.not_held().collect(),
            ..self.keeper_request()
        };
        self.backends
            .keeper
            .send(&request)
            .await
            .map_err(|error| format!("the node's keeper pod is not running ({error:#})"))
    }

    /// The keeper finds most clients sooner in MPS's log, whose lines may change with the driver.
    async fn announce_to_keeper(&self, clients: Vec<u32>) {
        if !clients.is_empty() {
            // If this fails, they are announced again for as long as they are not held.
            let _ = self.backends.keeper.send(&DaemonRequest { clients, ..self.keeper_request() }).await;
        }
    }

    async fn measure(&mut self, seen: &Snapshot<'_>) {
        let new_clients = self.clients.update(seen, |pid| self.backends.is_running(pid));
        self.separation.find_immovable(seen, &new_clients, &self.backends);
        self.announce_to_keeper(new_clients).await;

        let status = &mut self.report.status;
        (status.used_mib, status.utilization_percent) = (seen.sample.used_mib, seen.sample.utilization_percent);
        status.usage = usage::summarize(seen.containers, &status.usage);
        status.is_releasing = !seen.releasing.is_empty();
        status.kill_protection = Some(self.protection.update(seen, self.hold_seconds));
        let reported = self.backends.activity.exchange(busy_time::processes_on_gpu(seen, &self.clients));
        let events = self.busy_time.update(seen, &reported, &mut status.usage);
        let event;
        (status.external_mib, event) = self.external.update(seen, &status.info);
        self.report.record(events.into_iter().chain(event));
    }

    async fn enforce_limits(&mut self, seen: &Snapshot<'_>) {
        let driver_version = &self.report.status.info.driver_version;
        let mut events = self.outsiders.update(seen, driver_version, &*self.backends.processes, &mut self.killer);
        let mut context = KillContext {
            keeper_request: self.keeper_request(),
            protected: if self.hold_seconds > 0 { &seen.daemon.held } else { &[] },
            daemons: self.daemons.clients(),
            backends: &self.backends,
            killer: &mut self.killer,
        };
        let overruns = self.memory_cap.enforce(seen, &mut context).await;
        // A process that was killed for its memory has freed a context, as the next poll will show.
        if overruns.is_empty() {
            for (container, victim) in
                contexts::processes_to_kill(seen, &self.clients, self.cuda_starts.room_is_wanted())
            {
                context.kill_safely(victim).await;
                events.push(GpuEvent::TooManyContexts {
                    container: container.id(),
                    contexts: container.mps_clients().count(),
                });
            }
        }
        events.dedup();
        self.report.record(events.into_iter().chain(overruns));
    }

    /// A container that has the whole GPU has it to itself: no MPS server and no health check run beside it.
    async fn yield_whole_gpu(&mut self, is_starting: bool) {
        (self.running_check, self.daemons) = (JoinSet::new(), Daemons::default());
        self.report.status.quarantine = self.separation.on_held_whole(self.backends.now());
        self.cuda_starts.clear();
        self.report.status.first_check_done = true;
        self.health.on_held_whole(self.backends.now());
        if is_starting && let Err(error) = (self.backends.mps)(SHARED_DAEMON).shutdown_server().await {
            warn!(gpu = self.report.status.info.uuid, "stopping the idle MPS server: {error:#}");
        }
    }

    /// Recovers each daemon from its faults, and lets processes start CUDA. Returns whether the health check may run.
    async fn run_mps(&mut self, seen: &Snapshot<'_>, container_is_starting: bool) -> bool {
        let force_query = container_is_starting || self.health.health != Health::Healthy;
        let (assigned, is_exempt) =
            (|c: &Container| self.separation.pointed(c), |pid| self.outsiders.has_newer_libcuda(pid));
        let mut found = self.daemons.diagnose(seen, &self.backends, assigned, is_exempt, force_query).await;
        for client in self.clients.unseen() {
            let container = seen.shares().find(|container| container.allocation.id == client.container);
            if let Some(daemon) = container.and_then(|container| found.get_mut(&assigned(container))) {
                daemon.diagnosis.add_if_broken(client, |pid| self.backends.is_running(pid));
            }
        }
        for daemon in found.values_mut() {
            daemon.diagnosis.add_exiting(&self.clients, |pid| self.backends.is_exiting(pid));
        }

        recovery::kill_broken(
            found.values().map(|daemon| &daemon.diagnosis),
            seen.containers,
            &*self.backends.processes,
            &mut self.killer,
        );
        for (id, daemon) in &found {
            self.report_fault(seen, *id, daemon);
            if let Some(silent_for) = daemon.silent_for {
                let driver_version = &self.report.status.info.driver_version;
                let events =
                    self.outsiders.kill_hanging(seen, &daemon.connected, silent_for, driver_version, &mut self.killer);
                self.report.record(events);
            }
        }
        self.advance_quarantine(seen, &found);
        self.answer_cuda_starts(seen, &found).await;
        self.update_health(seen.keeper, &found[&SHARED_DAEMON].diagnosis)
    }

    /// MPS's log often names an innocent client, so the event blames no one.
    fn report_fault(&mut self, seen: &Snapshot, id: DaemonId, daemon: &DaemonDiagnosis) {
        let Some(cause) = daemon.diagnosis.cause.clone() else { return };
        let affected: Vec<_> =
            seen.shares().map(Container::id).filter(|id| daemon.diagnosis.affected.contains(id)).collect();
        if id == SHARED_DAEMON {
            self.report.record_fault(cause, affected, seen.now);
        } else if !affected.is_empty() {
            self.report.record([GpuEvent::FaultApart { cause, affected }]);
        }
    }

    fn advance_quarantine(&mut self, seen: &Snapshot, found: &Diagnoses) {
        let is_hardware = self.health.health == Health::Failed;
        let faulted =
            found.iter().filter(|(_, daemon)| daemon.is_new_fault && !is_hardware).map(|(id, _)| *id).collect();
        let promised_mib = gpushare_api::memory::limit_mib(seen.shares().map(Container::promised_gib).sum());
        let spare_servers = self.report.status.info.spare_servers(promised_mib + self.report.status.external_mib);
        let clients = self.daemons.clients();
        let mut events = self.separation.update(seen, clients, faulted, spare_servers, &self.backends);
        if self.health.health == Health::Healthy {
            events.extend(self.separation.rejoin_next(seen, clients, &self.backends, &mut self.killer));
        }
        self.report.status.quarantine = self.separation.status(seen, clients);
        self.report.record(events);
    }

    async fn answer_cuda_starts(&mut self, seen: &Snapshot<'_>, found: &Diagnoses) {
        let daemon_is_ready = |container: &Container| {
            let assigned = self.separation.assigned(container.allocation);
            let works =
                |daemon: &DaemonDiagnosis| daemon.diagnosis.mps == MpsState::Active && daemon.diagnosis.cause.is_none();
            self.separation.pointed(container) == assigned && found.get(&assigned).is_some_and(works)
        };
        let decided = self.cuda_starts.decide(
            seen,
            daemon_is_ready,
            &mut self.clients,
            &*self.backends.processes,
            &mut self.killer,
        );
        self.announce_to_keeper(decided.started.iter().map(|start| start.pid).collect()).await;
        self.report.record(decided.events);
    }

    /// Only the shared daemon decides the GPU's health. Returns whether the health check may run.
    fn update_health(&mut self, keeper: &KeeperResult, shared: &Diagnosis) -> bool {
        self.report.status.mps = shared.mps;
        let Some(why) = shared.cause.clone().or_else(|| shared.unavailable.clone()) else {
            // While a client may have lost its server, a passed check would make its container look ready.
            return self.health.health == Health::Healthy || !self.daemons.has_suspects();
        };
        let is_first_start =
            self.health.health == Health::Starting && keeper.as_ref().is_ok_and(|s| s.failure.is_none());
        if !is_first_start {
            self.report.status.broken |= shared.broken;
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
        self.report.status.first_check_done = true;
    }
}
