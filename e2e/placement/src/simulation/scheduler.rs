//! kube-scheduler's queue, and the placement process beside it: the real cache, extender and binder. Each bind is a
//! future of the real code, which the simulation polls, times out or drops in a restart.

use std::{
    cell::Cell,
    collections::{BTreeSet, VecDeque},
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use gpushare_api::{GpuNode, names::NOMINATED_NODE_ANNOTATION, pod::has_ended};
use gpushare_operator::{
    placement::{
        bind::{BIND_TIMEOUT, BindError, Binder, ExtenderBindingArgs, QUEUE_TIMEOUT},
        cache::{Cache, CacheState},
        cluster::ClusterState,
        extender::{self, ExtenderArgs},
        pod_info::{PodInfo, version},
        preemption::Victims,
        queue::Step,
    },
    watch::Key,
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    api::SimulatedApi,
    kubelet::Kubelet,
    store::{Store, node_of, uid_of},
    workload::namespace_of,
};
use crate::objects::{self, SOME_TIME};

/// A *bind* request that the scheduler is waiting for.
struct Bind {
    name: String,
    uid: String,
    started: Instant,
    queue_timed_out: Rc<Cell<bool>>,
    future: Pin<Box<dyn Future<Output = Result<(), BindError>>>>,
}

pub struct Scheduler {
    /// If false, the watch shows every bound pod as already admitted, so that no bind waits for a kubelet.
    bind_rule: bool,
    api: SimulatedApi,
    cache: Arc<Cache>,
    binder: Rc<Binder<SimulatedApi>>,
    /// The watch on GpuNodes.
    pub gpu_node_watch: VecDeque<GpuNode>,
    /// The names of the pods to schedule. A refused pod comes back only when it is requeued, or by chance.
    pub queue: BTreeSet<String>,
    binds: Vec<Bind>,
    pub preempted: u32,
}

impl Scheduler {
    pub fn new(api: SimulatedApi, bind_rule: bool) -> Self {
        let cache = Arc::new(Cache::new(ClusterState::default()));
        let binder = Rc::new(Binder::new(api.clone(), cache.clone()));
        let (gpu_node_watch, queue, binds) = Default::default();
        Self { bind_rule, api, cache, binder, gpu_node_watch, queue, binds, preempted: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.gpu_node_watch.is_empty() && self.queue.is_empty() && self.binds.is_empty() && self.api.is_idle()
    }

    pub fn has_timers(&self) -> bool {
        self.cache.read().queue.has_timers()
    }

    /// The placement process starts again with an empty cache. kube-scheduler keeps its queue, and retries the pods
    /// whose binds were cut off.
    pub fn restart(&mut self, store: &mut Store, kubelets: &[Kubelet], now: Instant) {
        self.api.stall();
        let old = std::mem::replace(self, Self::new(self.api.clone(), self.bind_rule));
        self.queue = old.queue.into_iter().chain(old.binds.into_iter().map(|bind| bind.name)).collect();
        self.preempted = old.preempted;
        store.watch.clear();
        self.cache.write(|state| {
            for kubelet in kubelets {
                state.cluster.set_node(&kubelet.name, Some(&kubelet.node));
                state.cluster.set_gpu_node(&kubelet.name, Some(&kubelet.report()));
            }
            for pod in store.all().filter(|pod| !has_ended(pod)) {
                self.show_pod(state, &pod.name_any(), Some(pod.clone()));
            }
            state.queue.adopt_pending_pods(&state.cluster, now);
        });
    }

    pub fn deliver_pod_events(&self, store: &mut Store, count: usize) {
        for (name, pod) in store.watch.drain(..count.min(store.watch.len())) {
            self.cache.write(|state| self.show_pod(state, &name, pod));
        }
    }

    fn show_pod(&self, state: &mut CacheState, name: &str, mut pod: Option<Pod>) {
        pod.iter_mut().filter(|pod| !self.bind_rule && !node_of(pod).is_empty()).for_each(objects::start);
        state.pods_version = state.pods_version.max(pod.as_ref().map_or(0, version));
        state.cluster.set_pod(&Key::new(namespace_of(name), name), pod.as_ref());
    }

    pub fn deliver_gpu_node_event(&mut self) {
        if let Some(node) = self.gpu_node_watch.pop_front() {
            self.cache.write(|state| state.cluster.set_gpu_node(&node.name_any(), Some(&node)));
        }
    }

    /// Filters and scores the nodes for one pod of the queue, and starts its bind.
    pub fn schedule(&mut self, store: &Store, kubelets: &[Kubelet], rng: &mut Rng, now: Instant) {
        let Some(name) = rng.choice(&self.queue).cloned() else { return };
        self.queue.remove(&name);
        let Some(pod) = store.get(&name).filter(|pod| node_of(pod).is_empty()) else { return };
        if self.binds.iter().any(|bind| bind.uid == uid_of(pod)) {
            return;
        }
        let args = |node_names| ExtenderArgs { pod: pod.clone(), node_names };
        let nodes = kubelets.iter().map(|kubelet| kubelet.name.clone()).collect();
        let scores = self.cache.write(|state| {
            let fitting = extender::filter(&state.cluster, &mut state.queue, args(nodes), now).node_names;
            extender::prioritize(&state.cluster, args(fitting))
        });
        if let Some(best) = scores.into_iter().max_by_key(|node| node.score) {
            self.start_bind(name, uid_of(pod).into(), best.host, now);
        }
    }

    fn start_bind(&mut self, name: String, uid: String, node: String, now: Instant) {
        let args = ExtenderBindingArgs {
            pod_name: name.clone(),
            pod_namespace: namespace_of(&name).into(),
            pod_uid: uid.clone(),
            node,
        };
        let queue_timed_out = Rc::new(Cell::new(false));
        let (binder, timed_out) = (self.binder.clone(), queue_timed_out.clone());
        let queue_timeout = poll_fn(move |_| if timed_out.get() { Poll::Ready(()) } else { Poll::Pending });
        let future = Box::pin(async move { binder.bind(&args, queue_timeout).await });
        self.binds.push(Bind { name, uid, started: now, queue_timed_out, future });
    }

    /// Lets each bind run, in a random order, until it has to wait. The scheduler retries a pod whose bind fails.
    pub fn poll_binds(&mut self, rng: &mut Rng, now: Instant) {
        rng.shuffle(&mut self.binds);
        self.binds.retain_mut(|bind| {
            bind.queue_timed_out.set(now - bind.started >= QUEUE_TIMEOUT);
            match bind.future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Pending if now - bind.started < BIND_TIMEOUT => return true,
                Poll::Ready(Ok(())) => {}
                Poll::Pending | Poll::Ready(Err(_)) => drop(self.queue.insert(bind.name.clone())),
            }
            false
        });
    }

    /// Carries out the steps that the real queue decides. Returns whether there were any.
    pub fn requeue(&mut self, store: &mut Store, now: Instant) -> Result<bool> {
        let steps = self.cache.write(|state| state.queue.steps(&mut state.cluster, &state.budgets, now));
        for step in &steps {
            let (Step::Requeue(pod) | Step::Preempt { pod, .. }) = step;
            let nominate = |stored: &mut Pod| {
                if let Step::Preempt { node, .. } = step {
                    stored.annotations_mut().insert(NOMINATED_NODE_ANNOTATION.into(), node.clone());
                }
            };
            if !store.update(&pod.key.name, |stored| version(stored) == pod.version, nominate) {
                continue;
            }
            match step {
                Step::Requeue(_) => self.cache.write(|state| state.queue.mark_requeued(&pod.key, now)),
                Step::Preempt { victims, .. } => self.preempt(store, pod, victims)?,
            }
            self.queue.insert(pod.key.name.clone());
        }
        Ok(!steps.is_empty())
    }

    fn preempt(&mut self, store: &mut Store, pod: &PodInfo, victims: &Victims) -> Result<()> {
        self.cache.write(|state| state.cluster.set_nomination_expired(&pod.key, false));
        for victim in victims {
            ensure!(victim.request.priority < pod.request.priority, "{} is evicted for no higher priority", victim.uid);
            let has_all_victims = |gpu| victims.iter().all(|other| other.plan.gpus().any(|own| own == gpu));
            let on_one_gpu =
                victim.plan.gpus().any(has_all_victims) || victims.iter().any(|other| other.plan.gpus().count() > 1);
            ensure!(on_one_gpu || pod.request.whole > 0, "pods on two GPUs are evicted for {}", pod.uid);
            let is_victim = |stored: &_| uid_of(stored) == victim.uid;
            store.update(&victim.key.name, is_victim, |stored| stored.metadata.deletion_timestamp = Some(SOME_TIME));
            self.preempted += 1;
        }
        self.deliver_pod_events(store, usize::MAX);
        Ok(())
    }
}
