//! The real ledger, bind rule and allocator among a simulated API server, scheduler and kubelets. A seed decides who
//! takes the next step, so watches lag and overtake each other, pods are deleted at any moment and their names used
//! again, GPUs fault, and the extender restarts between any two steps of a bind.

mod kubelet;
mod scheduler;
mod store;
mod workload;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use gpushare_api::{
    names::WHOLE_RESOURCE,
    node::Health,
    pod::{has_ended, is_unallocated},
};
use gpushare_operator::placement::claim::Claim;
use kube::ResourceExt;

use self::{
    kubelet::Kubelet,
    scheduler::Scheduler,
    store::{Order, Store, node_of, uid_of},
};
use crate::objects::{self, SOME_TIME};

/// The number of pod names, and so the most pods that exist at once.
const NAMES: u32 = 50;
/// After this many pods the cluster is left to come to rest, and then no waiting pod may fit anywhere.
const PODS_BETWEEN_RESTS: u32 = 50;
const STEP: Duration = Duration::from_millis(5);

#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub created: u32,
    pub admitted: u32,
    pub deleted: u32,
    pub preempted: u32,
    pub restarts: u32,
}

struct World {
    rng: Rng,
    now: Instant,
    bind_rule: bool,
    store: Store,
    kubelets: Vec<Kubelet>,
    scheduler: Scheduler,
    tally: Tally,
}

/// Fails at the first broken promise. Without `bind_rule`, a bind does not wait for `Ledger::is_clear`.
pub fn run(seed: u64, pods: u32, bind_rule: bool) -> Result<Tally> {
    let mut world = World {
        rng: Rng::with_seed(seed),
        now: Instant::now(),
        bind_rule,
        store: Store::default(),
        kubelets: workload::kubelets(),
        scheduler: Scheduler::default(),
        tally: Tally::default(),
    };
    world.scheduler.restart(&mut world.store, &world.kubelets, world.now);
    while world.tally.created < pods {
        let until = pods.min(world.tally.created + PODS_BETWEEN_RESTS);
        while world.tally.created < until {
            if world.rng.u32(0..5) == 0 { world.disturb() } else { world.work()? }
        }
        world.rest()?;
    }
    world.finish()?;
    Ok(Tally { preempted: world.scheduler.preempted, ..world.tally })
}

impl World {
    /// What users, applications and faults do.
    fn disturb(&mut self) {
        let name = format!("pod-{}", self.rng.u32(0..NAMES));
        match (self.store.get(&name), self.rng.u32(0..400)) {
            (_, 0) => {
                self.scheduler.restart(&mut self.store, &self.kubelets, self.now);
                self.tally.restarts += 1;
            }
            (_, 1..5) => {
                let index = self.rng.usize(..self.kubelets.len());
                let gpu = self.rng.usize(..self.kubelets[index].gpus().len());
                self.kubelets[index]
                    .set_health(gpu, if self.rng.u32(0..8) == 0 { Health::Faulted } else { Health::Healthy });
                self.report(index);
            }
            (None, _) => {
                self.tally.created += 1;
                let mut pod = workload::arrival(&name, &mut self.rng);
                pod.metadata.uid = Some(format!("uid-{}", self.tally.created));
                self.store.create(pod);
                self.scheduler.queue.insert(name);
            }
            (Some(pod), _) if has_ended(pod) => self.store.delete(&name),
            (Some(pod), luck @ 5..45) => {
                self.tally.deleted += u32::from(pod.metadata.deletion_timestamp.is_none());
                if node_of(pod).is_empty() || luck < 25 {
                    self.store.delete(&name);
                } else {
                    self.store.update(&name, |_| true, |pod| pod.metadata.deletion_timestamp = Some(SOME_TIME));
                }
            }
            (Some(pod), _) if !is_unallocated(pod) => self.end(&name),
            (Some(_), 45..100) => drop(self.scheduler.queue.insert(name)),
            (Some(_), _) => {}
        }
    }

    /// One step of one part.
    fn work(&mut self) -> Result<()> {
        self.now += STEP;
        let index = self.rng.usize(..self.kubelets.len());
        let (store, kubelet) = (&mut self.store, &mut self.kubelets[index]);
        match self.rng.u32(0..40) {
            0..6 => self.scheduler.hear_of_pods(store, self.rng.usize(1..6)),
            6..12 => self.scheduler.hear_of_gpus(),
            12..17 => self.scheduler.schedule(store, &self.kubelets, &mut self.rng, self.now),
            17..23 => self.scheduler.bind(store, &mut self.rng, self.bind_rule),
            23..28 => self.scheduler.land(store),
            28 => drop(self.scheduler.attend(store, self.now)?),
            29..35 => {
                match store.orders.get_mut(&kubelet.name).and_then(|orders| orders.pop_front()) {
                    Some(Order::Admit(pod)) => {
                        kubelet.admit(&pod, store)?;
                        self.tally.admitted += 1;
                    }
                    Some(Order::Drop { uid }) => kubelet.release(&uid),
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
        let (report, reports) = (self.kubelets[index].report(), &mut self.scheduler.reports);
        // The plugin skips some of its states.
        if reports.back().is_some_and(|last| last.metadata.name == report.metadata.name) {
            reports.pop_back();
        }
        reports.push_back(report);
    }

    /// The kubelet frees a pod's devices before it writes that the pod has ended.
    fn end(&mut self, name: &str) {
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

    fn rest(&mut self) -> Result<()> {
        for _ in 0..2_000 {
            (0..50).try_for_each(|_| self.work())?;
            self.running(true).iter().for_each(|name| self.end(name));
            let is_idle = self.scheduler.is_idle()
                && self.store.watch.is_empty()
                && self.store.orders.values().all(|orders| orders.is_empty())
                && self.kubelets.iter().all(|kubelet| kubelet.unreported.is_empty());
            if is_idle && !self.scheduler.attend(&mut self.store, self.now)? && !self.scheduler.has_timers() {
                return self.check_at_rest();
            }
        }
        bail!("the cluster does not come to rest")
    }

    fn check_at_rest(&self) -> Result<()> {
        let held = || self.kubelets.iter().flat_map(|kubelet| &kubelet.held);
        let anchor = |claim: &Claim| held().find(|held| claim.same_gpu && held.claim.share == claim.share);
        for held in held() {
            ensure!(anchor(&held.claim).is_none_or(|first| first.gpu == held.gpu), "{} left its share's GPU", held.uid);
        }
        for pod in self.store.on("") {
            let claim = Claim::of(pod, WHOLE_RESOURCE);
            let anchor = anchor(&claim).map(|held| held.gpu.as_str());
            let room = self.kubelets.iter().find(|kubelet| kubelet.has_room(&claim, anchor));
            ensure!(room.is_none(), "{} waits though it fits", uid_of(pod));
        }
        Ok(())
    }

    /// With every GPU well and no more pods coming, all that could ever fit must run.
    fn finish(&mut self) -> Result<()> {
        for index in 0..self.kubelets.len() {
            (0..self.kubelets[index].gpus().len())
                .for_each(|gpu| self.kubelets[index].set_health(gpu, Health::Healthy));
            self.report(index);
        }
        loop {
            self.rest()?;
            let running = self.running(false);
            if running.is_empty() {
                break;
            }
            running.iter().for_each(|name| self.end(name));
        }
        for pod in self.store.on("") {
            ensure!(Claim::of(pod, WHOLE_RESOURCE).gib == workload::TOO_LARGE, "{} was never placed", uid_of(pod));
        }
        Ok(())
    }
}
