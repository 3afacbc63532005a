//! A cluster's objects, and a replay of moves through the real extender. It shares no code with the planner: what the
//! scheduler would allow is worked out here from each [`Workload`].

use std::time::Instant;

use gpushare_api::{
    GpuNode,
    names::{MEMORY_RESOURCE, NOMINATED_GPUS_ANNOTATION, NOMINATED_NODE_ANNOTATION, WHOLE_RESOURCE},
};
use gpushare_operator::{
    placement::{
        cluster::{ClusterState, PlacementSettings},
        defrag::{DefragPlan, NoPlan, Planner},
        extender::{self, ExtenderArgs},
        preemption::Budgets,
        queue::PendingQueue,
    },
    watch::Key,
};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use placement_trials::objects::{self, SOME_TIME};
use serde_json::{Value, from_value, json};

pub const NODE_CPUS: u32 = 8;

/// What a pod is made from.
#[derive(Clone, Debug)]
pub struct Workload {
    pub name: String,
    pub namespace: &'static str,
    pub gib: u32,
    pub whole: u32,
    /// Its share's name and fields.
    pub share: (String, Value),
    pub controller: Option<&'static str>,
    pub priority: i32,
    pub cpus: u32,
    /// A label that its node must have.
    pub pool: Option<&'static str>,
    pub tolerates: bool,
    /// It has a volume that only its first node has.
    pub has_volume: bool,
    /// Its pod names its node.
    pub bypasses: bool,
    /// The disruption budget of its namespace covers it.
    pub guarded: bool,
}

impl Workload {
    /// A Deployment's pod with a plain share.
    pub fn new(name: &str, gib: u32) -> Self {
        Self {
            name: name.into(),
            namespace: "a",
            gib,
            whole: 0,
            share: (name.into(), json!({})),
            controller: Some("ReplicaSet"),
            priority: 0,
            cpus: 0,
            pool: None,
            tolerates: false,
            has_volume: false,
            bypasses: false,
            guarded: false,
        }
    }

    pub fn key(&self) -> Key {
        Key::new(self.namespace, &self.name)
    }

    pub fn pod(&self) -> Pod {
        let asked = [(MEMORY_RESOURCE, self.gib), (WHOLE_RESOURCE, self.whole)];
        let mut pod = objects::pod(&self.name, &Vec::from_iter(asked.into_iter().filter(|(_, amount)| *amount > 0)));
        if self.gib > 0 {
            pod = objects::join(pod, &self.share.0, self.share.1.clone());
        }
        pod.metadata.namespace = Some(self.namespace.into());
        pod.labels_mut().insert("guarded".into(), self.guarded.to_string());
        pod.owner_references_mut().extend(self.controller.map(|kind| {
            let version = if kind == "Job" { "batch/v1" } else { "apps/v1" };
            from_value(json!({"apiVersion": version, "kind": kind, "name": "o", "uid": "o", "controller": true}))
                .unwrap()
        }));
        let spec = pod.spec.get_or_insert_default();
        spec.priority = Some(self.priority);
        spec.preemption_policy = Some("Never".into());
        spec.node_selector = self.pool.map(|pool| [("pool".into(), pool.into())].into());
        spec.tolerations = self.tolerates.then(|| from_value(json!([{"key": "t", "operator": "Exists"}])).unwrap());
        let volume = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]);
        spec.volumes = self.has_volume.then(|| from_value(volume).unwrap());
        spec.containers[0].resources.get_or_insert_default().requests =
            from_value(json!({"cpu": self.cpus.to_string()})).unwrap();
        pod
    }
}

#[derive(Clone, Debug)]
pub struct Machine {
    pub name: String,
    pub pool: &'static str,
    pub tainted: bool,
    pub node: Node,
    pub gpu_node: GpuNode,
}

impl Machine {
    pub fn new(name: &str, gpus: &[u32], pool: &'static str, tainted: bool) -> Self {
        let gpus: Vec<_> = gpus.iter().map(|gib| (if *gib > 15 { "NVIDIA L4" } else { "NVIDIA T4" }, *gib)).collect();
        let (mut node, mut gpu_node) = objects::node(name, &gpus);
        objects::gpus(&mut gpu_node).iter_mut().zip(0..).for_each(|(gpu, index)| gpu.index = index);
        node.labels_mut().insert("pool".into(), pool.into());
        node.spec = tainted.then(|| from_value(json!({"taints": [{"key": "t", "effect": "NoSchedule"}]})).unwrap());
        let allocatable = node.status.get_or_insert_default().allocatable.get_or_insert_default();
        allocatable.append(&mut from_value(json!({"cpu": NODE_CPUS.to_string(), "pods": "110"})).unwrap());
        Self { name: name.into(), pool, tainted, node, gpu_node }
    }
}

#[derive(Clone, Debug)]
pub struct Running {
    pub workload: Workload,
    pub node: String,
    /// UUIDs with commas between.
    pub gpus: String,
    pod: Pod,
}

pub struct World {
    pub machines: Vec<Machine>,
    pub running: Vec<Running>,
    pub state: ClusterState,
    pub budgets: Budgets,
    pub queue: PendingQueue,
    pub now: Instant,
    max_isolated_gpus: Option<u32>,
}

impl World {
    pub fn new(machines: Vec<Machine>, max_isolated_gpus: Option<u32>) -> Self {
        let mut state = ClusterState::new(PlacementSettings { max_isolated_gpus, ..PlacementSettings::default() });
        for machine in &machines {
            state.set_node(&machine.name, Some(&machine.node));
            state.set_gpu_node(&machine.name, Some(&machine.gpu_node));
        }
        let (running, budgets, queue) = Default::default();
        Self { machines, running, state, budgets, queue, now: Instant::now(), max_isolated_gpus }
    }

    fn copy(&self) -> Self {
        let mut copy = Self::new(self.machines.clone(), self.max_isolated_gpus);
        self.running.iter().for_each(|running| copy.see(&running.pod));
        Self { running: self.running.clone(), ..copy }
    }

    pub fn see(&mut self, pod: &Pod) {
        self.state.set_pod(&Key::of(&pod.metadata), Some(pod));
    }

    pub fn allow_disruptions(&mut self, namespace: &str, allowed: usize) {
        let counts =
            json!({"disruptionsAllowed": allowed, "currentHealthy": 0, "desiredHealthy": 0, "expectedPods": 0});
        let budget = json!({"spec": {"selector": {"matchLabels": {"guarded": "true"}}}, "status": counts});
        self.budgets.set(&Key::new(namespace, "budget"), Some(&from_value(budget).unwrap()));
    }

    /// Starts a pod on these GPUs, such as `n-0`.
    pub fn run(&mut self, workload: Workload, gpus: &str) {
        let (mut pod, node) = (workload.pod(), &gpus[..1]);
        objects::bind(&mut pod, node, if workload.bypasses { "" } else { gpus });
        objects::start(&mut pod);
        self.see(&pod);
        self.running.push(Running { workload, node: node.into(), gpus: gpus.into(), pod });
    }

    /// The nodes that the scheduler would offer. A replacement has the CPU of the pod on `former_node` that it replaces.
    pub fn nodes_for(&self, workload: &Workload, former_node: Option<&str>) -> Vec<String> {
        let suits = |machine: &&Machine| {
            let here = self.running.iter().filter(|running| running.node == machine.name);
            let has_cpus = here.map(|running| running.workload.cpus).sum::<u32>() + workload.cpus <= NODE_CPUS;
            workload.pool.is_none_or(|pool| pool == machine.pool)
                && (workload.tolerates || !machine.tainted)
                && former_node.map_or(has_cpus, |former| former == machine.name || (has_cpus && !workload.has_volume))
        };
        self.machines.iter().filter(suits).map(|machine| machine.name.clone()).collect()
    }

    /// The nodes with room, or else the reasons.
    pub fn filter(&mut self, pod: &Pod, node_names: Vec<String>) -> Result<Vec<String>, String> {
        self.see(pod);
        let args = ExtenderArgs { pod: pod.clone(), node_names };
        let answer = extender::filter(&self.state, &mut self.queue, args, self.now);
        let reasons = Vec::from_iter(answer.failed_and_unresolvable_nodes.texts.into_values()).join(", ");
        Some(answer.node_names).filter(|nodes| !nodes.is_empty()).ok_or(reasons)
    }

    /// Schedules and starts the pod, and gives its GPUs.
    pub fn place(&mut self, workload: Workload, pod: &Pod, nodes: Vec<String>) -> Option<String> {
        let node_names = self.filter(pod, nodes).ok()?;
        let scores = extender::prioritize(&self.state, ExtenderArgs { pod: pod.clone(), node_names });
        let best = scores.into_iter().rev().max_by_key(|node| node.score)?;
        self.state.reserve(&workload.key(), &best.host)?.ok()?;
        let gpus = self.state.mark_sent(&workload.key())?.plan.to_string();
        self.run(workload, &gpus);
        Some(gpus)
    }

    pub fn plan(&mut self, waiting: &Workload, max_steps: usize) -> Result<DefragPlan, NoPlan> {
        self.see(&waiting.pod());
        let planner = Planner { cluster: &self.state, budgets: &self.budgets, obstacle: &|_| None, max_steps };
        planner.plan(self.state.pod(&waiting.key()).unwrap(), &self.nodes_for(waiting, None))
    }

    /// The GPUs that the waiting pod would get on their node if these pods were gone.
    pub fn gpus_without(&mut self, waiting: &Workload, pods: &[Running]) -> Option<String> {
        pods.iter().for_each(|running| self.state.set_pod(&running.workload.key(), None));
        let fits = self.state.reserve(&waiting.key(), &pods[0].node) == Some(Ok(()));
        let gpus = self.state.pod(&waiting.key()).filter(|_| fits).map(|pod| pod.plan.to_string());
        self.state.release(&waiting.key());
        pods.iter().for_each(|running| self.see(&running.pod));
        gpus
    }

    /// Does on a copy what `defrag --apply` does. An evicted pod exits before its replacement comes if `exit_first`, and
    /// otherwise after all have come. Gives each replacement's GPU and then the waiting pod's, if all of them start.
    pub fn replay(&self, waiting: &Workload, held: &str, pods: &[Running], exit_first: bool) -> Option<Vec<String>> {
        let (mut world, mut gpus, pod) = (self.copy(), Vec::new(), holding(waiting, held, "then"));
        world.see(&pod);
        for Running { workload, node, pod, .. } in pods {
            let mut evicted = pod.clone();
            evicted.metadata.deletion_timestamp = Some(SOME_TIME);
            world.state.set_pod(&workload.key(), Some(&evicted).filter(|_| !exit_first));
            let new = Workload { name: format!("{}-new", workload.name), ..workload.clone() };
            gpus.push(world.place(new.clone(), &new.pod(), world.nodes_for(workload, Some(node)))?);
        }
        for Running { workload, .. } in pods {
            world.state.set_pod(&workload.key(), None);
            world.running.retain(|running| running.workload.name != workload.name);
        }
        gpus.push(world.place(waiting.clone(), &pod, world.nodes_for(waiting, None))?);
        Some(gpus)
    }
}

/// The waiting pod as `defrag --apply` annotates it.
pub fn holding(waiting: &Workload, gpus: &str, renewed: &str) -> Pod {
    let mut pod = waiting.pod();
    pod.annotations_mut().insert(NOMINATED_NODE_ANNOTATION.into(), gpus[..1].into());
    pod.annotations_mut().insert(NOMINATED_GPUS_ANNOTATION.into(), format!("{gpus}@{renewed}"));
    pod
}
