//! Runs the real cache, extender, binder and allocator among a simulated API server, scheduler and kubelets.
//!
//! A seed decides which part takes the next step. So watches lag and overtake each other, pods are deleted at any
//! moment and their names reused, GPUs fault or are cordoned and reserved, and placement restarts between any two
//! requests of a bind.

mod api;
mod kubelet;
mod scheduler;
mod store;
mod workload;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use gpushare_api::{
    gpu_settings::GpuSettings,
    names::WHOLE_RESOURCE,
    node::Health,
    pod::{has_ended, is_unallocated},
};
use gpushare_operator::placement::request::GpuRequest;
use kube::ResourceExt;

use self::{
    api::SimulatedApi,
    kubelet::Kubelet,
    scheduler::Scheduler,
    store::{KubeletEvent, Store, node_of, uid_of},
};
use crate::objects::{self, SOME_TIME};

/// The number of pod names, and so the most pods that exist at once.
const NAMES: u32 = 50;
/// After this many pods the cluster is left to settle, and then no pending pod may fit anywhere.
const PODS_PER_ROUND: u32 = 50;
const STEP: Duration = Duration::from_millis(5);

#[derive(Debug, Default, PartialEq)]
pub struct Counts {
    pub created: u32,
    pub admitted: u32,
    pub deleted: u32,
    pub preempted: u32,
    pub restarts: u32,
    pub cordons: u32,
    pub reservations: u32,
}

struct Simulation {
    rng: Rng,
    now: Instant,
    api: SimulatedApi,
    store: Store,
    kubelets: Vec<Kubelet>,
    scheduler: Scheduler,
    counts: Counts,
}

/// Fails at the first broken invariant. Without `bind_rule`, binds do not wait for the kubelet to admit earlier pods.
pub fn run(seed: u64, pods: u32, bind_rule: bool) -> Result<Counts> {
    let api = SimulatedApi::default();
    let mut simulation = Simulation {
        rng: Rng::with_seed(seed),
        now: Instant::now(),
        api: api.clone(),
        store: Store::default(),
        kubelets: workload::kubelets(),
        scheduler: Scheduler::new(api, bind_rule),
        counts: Counts::default(),
    };
    (0..simulation.kubelets.len()).for_each(|index| simulation.report(index));
    simulation.scheduler.restart(&mut simulation.store, &simulation.kubelets, simulation.now);
    while simulation.counts.created < pods {
        let until = pods.min(simulation.counts.created + PODS_PER_ROUND);
        while simulation.counts.created < until {
            if simulation.rng.u32(0..8) == 0 { simulation.disturb() } else { simulation.work()? }
        }
        simulation.settle()?;
    }
    simulation.finish()?;
    Ok(Counts { preempted: simulation.scheduler.preempted, ..simulation.counts })
}

impl Simulation {
    /// What users, applications and faults do.
    fn disturb(&mut self) {
        let name = format!("pod-{}", self.rng.u32(0..NAMES));
        match (self.store.get(&name), self.rng.u32(0..400)) {
            (_, 0) => {
                self.scheduler.restart(&mut self.store, &self.kubelets, self.now);
                self.counts.restarts += 1;
            }
            (_, 1..5) => {
                let index = self.rng.usize(..self.kubelets.len());
                let gpu = self.rng.usize(..self.kubelets[index].gpus().len());
                self.kubelets[index]
                    .set_health(gpu, if self.rng.u32(0..8) == 0 { Health::Faulted } else { Health::Healthy });
                self.report(index);
            }
            (_, 396..) => self.change_settings(),
            (None, _) => {
                self.counts.created += 1;
                let mut pod = workload::new_pod(&name, &mut self.rng);
                pod.metadata.uid = Some(format!("uid-{}", self.counts.created));
                self.store.create(pod);
                self.scheduler.queue.insert(name);
            }
            (Some(pod), _) if has_ended(pod) => self.store.delete(&name),
            (Some(pod), roll @ 5..45) => {
                self.counts.deleted += u32::from(pod.metadata.deletion_timestamp.is_none());
                if node_of(pod).is_empty() || roll < 25 {
                    self.store.delete(&name);
                } else {
                    self.store.update(&name, |_| true, |pod| pod.metadata.deletion_timestamp = Some(SOME_TIME));
                }
            }
            (Some(pod), _) if !is_unallocated(pod) => self.complete(&name),
            (Some(_), 45..100) => drop(self.scheduler.queue.insert(name)),
            (Some(_), _) => {}
        }
    }

    /// Cordons, drains, reserves or opens a GPU.
    fn change_settings(&mut self) {
        let node = self.rng.usize(..self.kubelets.len());
        let mut settings =
            GpuSettings { index: self.rng.u32(..self.kubelets[node].gpus().len() as u32), ..Default::default() };
        match self.rng.usize(0..16) {
            team @ 0..3 => settings.reserved_for = Some(workload::NAMESPACES[team].into()),
            3 => settings.cordoned = true,
            4 => settings.drain = true,
            _ => {}
        }
        self.counts.cordons += u32::from(settings.is_closed());
        self.counts.reservations += u32::from(settings.reserved_for.is_some());
        self.kubelets[node].set_settings(settings, self.counts.created);
        self.report(node);
    }

    /// One step of one part.
    fn work(&mut self) -> Result<()> {
        self.now += STEP;
        let index = self.rng.usize(..self.kubelets.len());
        let (store, kubelet) = (&mut self.store, &mut self.kubelets[index]);
        match self.rng.u32(0..52) {
            0..6 => self.scheduler.deliver_pod_events(store, self.rng.usize(1..6)),
            6..12 => self.scheduler.deliver_gpu_node_event(),
            12..17 => self.scheduler.schedule(store, &self.kubelets, &mut self.rng, self.now),
            17..29 => self.scheduler.poll_binds(&mut self.rng, self.now),
            29..40 => self.api.deliver(store, &mut self.rng),
            40 => drop(self.scheduler.requeue(store, self.now)?),
            41..47 => {
                match store.kubelet_watches.get_mut(&kubelet.name).and_then(|watch| watch.pop_front()) {
                    Some(KubeletEvent::Admit(pod)) => {
                        kubelet.admit(&pod, store)?;
                        self.counts.admitted += 1;
                    }
                    Some(KubeletEvent::Delete { uid }) => kubelet.release(&uid),
                    None => return Ok(()),
                }
                self.report(index);
            }
            _ => {
                if let Some(index) = self.rng.choice(0..kubelet.unreported.len()) {
                    let (name, uid) = kubelet.unreported.swap_remove(index);
                    store.update(&name, |pod| uid_of(pod) == uid, objects::start);
                }
            }
        }
        Ok(())
    }

    fn report(&mut self, index: usize) {
        let (report, reports) = (self.kubelets[index].report(), &mut self.scheduler.gpu_node_watch);
        self.store.gpu_nodes.insert(report.name_any(), report.clone());
        // The plugin skips some of its states.
        if reports.back().is_some_and(|last| last.metadata.name == report.metadata.name) {
            reports.pop_back();
        }
        reports.push_back(report);
    }

    /// The kubelet frees a pod's devices before it writes that the pod has finished.
    fn complete(&mut self, name: &str) {
        let Some(pod) = self.store.get(name) else { return };
        if let Some(index) = self.kubelets.iter().position(|kubelet| kubelet.name == node_of(pod)) {
            self.kubelets[index].release(uid_of(pod));
            self.report(index);
        }
        self.store.update(name, |_| true, |pod| pod.status.get_or_insert_default().phase = Some("Succeeded".into()));
    }

    fn running(&self, only_leaving: bool) -> Vec<String> {
        let running = self.store.all().filter(|pod| !has_ended(pod) && !is_unallocated(pod));
        running.filter(|pod| !only_leaving || pod.metadata.deletion_timestamp.is_some()).map(|p| p.name_any()).collect()
    }

    fn settle(&mut self) -> Result<()> {
        for _ in 0..2_000 {
            (0..50).try_for_each(|_| self.work())?;
            self.running(true).iter().for_each(|name| self.complete(name));
            let is_idle = self.scheduler.is_idle()
                && self.store.watch.is_empty()
                && self.store.kubelet_watches.values().all(|kubelet_watches| kubelet_watches.is_empty())
                && self.kubelets.iter().all(|kubelet| kubelet.unreported.is_empty());
            if is_idle && !self.scheduler.requeue(&mut self.store, self.now)? && !self.scheduler.has_timers() {
                return self.check_settled();
            }
        }
        bail!("the cluster does not settle")
    }

    fn check_settled(&self) -> Result<()> {
        let allocations = || self.kubelets.iter().flat_map(|kubelet| &kubelet.allocations);
        let pinned_gpu =
            |request: &GpuRequest| allocations().find(|held| request.same_gpu && held.request.share == request.share);
        for held in allocations() {
            ensure!(
                pinned_gpu(&held.request).is_none_or(|first| first.gpu == held.gpu),
                "{} left its share's GPU",
                held.uid
            );
        }
        for pod in self.store.on("") {
            let request = GpuRequest::of(pod, WHOLE_RESOURCE);
            let pinned_gpu = pinned_gpu(&request).map(|held| held.gpu.as_str());
            let capacity = self.kubelets.iter().find(|kubelet| kubelet.has_room(&request, pinned_gpu));
            ensure!(capacity.is_none(), "{} waits though it fits", uid_of(pod));
        }
        Ok(())
    }

    /// With every GPU healthy and open, and no more pods coming, every pod that could ever fit must run.
    fn finish(&mut self) -> Result<()> {
        for index in 0..self.kubelets.len() {
            for gpu in 0..self.kubelets[index].gpus().len() {
                self.kubelets[index].set_health(gpu, Health::Healthy);
                self.kubelets[index].set_settings(GpuSettings { index: gpu as u32, ..Default::default() }, 0);
            }
            self.report(index);
        }
        loop {
            self.settle()?;
            let running = self.running(false);
            if running.is_empty() {
                break;
            }
            running.iter().for_each(|name| self.complete(name));
        }
        for pod in self.store.on("") {
            ensure!(GpuRequest::of(pod, WHOLE_RESOURCE).gib == workload::TOO_LARGE, "{} was never placed", uid_of(pod));
        }
        Ok(())
    }
}
