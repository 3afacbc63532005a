//! A cluster state, and short ways to fill and query it.

use std::time::Instant;

use gpushare_api::{
    GpuNode,
    names::{MEMORY_RESOURCE, WHOLE_RESOURCE},
};
use gpushare_operator::{
    placement::{
        cluster::{ClusterState, PlacementSettings},
        extender::{self, ExtenderArgs, ExtenderFilterResult},
        preemption::Budgets,
        queue::{PendingQueue, Step},
    },
    watch::Key,
};
use k8s_openapi::api::core::v1::Pod;
use placement_trials::objects::{self, NAMESPACE, join, pod};
use serde_json::{Value, json};

pub fn key(name: &str) -> Key {
    Key::new(NAMESPACE, name)
}

/// A pod of the share that the letters of its name spell: a1 and a2 are of share a.
pub fn member(name: &str, gib: u32, fields: Value) -> Pod {
    join(pod(name, &[(MEMORY_RESOURCE, gib)]), name.trim_end_matches(char::is_numeric), fields)
}

pub fn share(name: &str, gib: u32) -> Pod {
    member(name, gib, json!({}))
}

pub fn whole(name: &str, count: u32) -> Pod {
    pod(name, &[(WHOLE_RESOURCE, count)])
}

pub struct Cluster {
    pub state: ClusterState,
    pub queue: PendingQueue,
    pub budgets: Budgets,
    pub now: Instant,
    nodes: Vec<(String, GpuNode)>,
}

impl Cluster {
    /// Nodes n, o, p with GPUs of these sizes, named n-0, n-1, o-0.
    pub fn new(nodes: &[&[u32]]) -> Self {
        Self::with(PlacementSettings::default(), nodes)
    }

    pub fn with(settings: PlacementSettings, nodes: &[&[u32]]) -> Self {
        let (state, queue, budgets) = (ClusterState::new(settings), PendingQueue::default(), Budgets::default());
        let mut cluster = Self { state, queue, budgets, now: Instant::now(), nodes: Vec::new() };
        for (name, sizes) in ["n", "o", "p"].into_iter().zip(nodes) {
            let gpus: Vec<_> = sizes.iter().map(|gib| ("NVIDIA A100-SXM4-80GB", *gib)).collect();
            let (node, gpu_node) = objects::node(name, &gpus);
            cluster.state.set_node(name, Some(&node));
            cluster.state.set_gpu_node(name, Some(&gpu_node));
            cluster.nodes.push((name.into(), gpu_node));
        }
        cluster
    }

    /// Changes the GpuNode of n.
    pub fn report(&mut self, change: impl FnOnce(&mut GpuNode)) {
        change(&mut self.nodes[0].1);
        self.state.set_gpu_node("n", Some(&self.nodes[0].1));
    }

    pub fn see(&mut self, pod: &Pod) {
        self.state.set_pod(&Key::of(&pod.metadata), Some(pod));
    }

    pub fn remove(&mut self, name: &str) {
        self.state.set_pod(&key(name), None);
    }

    pub fn run(&mut self, mut pod: Pod, plan: &str) -> Pod {
        objects::bind(&mut pod, &plan[..1], plan);
        objects::start(&mut pod);
        self.see(&pod);
        pod
    }

    pub fn filter(&mut self, pod: &Pod) -> ExtenderFilterResult {
        self.see(pod);
        let node_names = self.nodes.iter().map(|(name, _)| name.clone()).collect();
        extender::filter(&self.state, &mut self.queue, ExtenderArgs { pod: pod.clone(), node_names }, self.now)
    }

    /// Schedules and starts the pod, and gives its plan.
    pub fn place(&mut self, pod: Pod) -> String {
        let filtered = self.filter(&pod);
        let scores =
            extender::prioritize(&self.state, ExtenderArgs { pod: pod.clone(), node_names: filtered.node_names });
        let best = scores.into_iter().rev().max_by_key(|node| node.score);
        let best = best.unwrap_or_else(|| panic!("refused: {:?}", filtered.failed_and_unresolvable_nodes.texts));
        let key = Key::of(&pod.metadata);
        assert_eq!(self.state.reserve(&key, &best.host), Some(Ok(())));
        self.queue.forget(&key);
        let plan = self.state.mark_sent(&key).unwrap().plan.to_string();
        self.run(pod, &plan);
        plan
    }

    #[track_caller]
    pub fn refuses(&mut self, pod: &Pod, words: &str) {
        let filtered = self.filter(pod);
        let texts = filtered.failed_and_unresolvable_nodes.texts;
        assert!(texts.values().any(|text| text.contains(words)), "{texts:?}; fits on {:?}", filtered.node_names);
    }

    /// What is left of the scheduler's own victims on a node, with ours after them. None: the node is dropped.
    pub fn add_victims(&mut self, pod: &Pod, node: &str, uids: &[&str]) -> Option<String> {
        let pods: Vec<_> = uids.iter().map(|uid| json!({"UID": uid})).collect();
        let args = json!({"Pod": pod, "NodeNameToMetaVictims": {node: {"Pods": pods, "NumPDBViolations": 0}}});
        let args = serde_json::from_value(args).unwrap();
        let answer = extender::preempt(&self.state, &mut self.queue, &self.budgets, args, self.now);
        let pods = &answer.node_name_to_meta_victims.get(node)?.pods;
        Some(pods.iter().map(|pod| pod.uid.as_str()).collect::<Vec<_>>().join(" "))
    }

    /// Filters as the scheduler does when only this node suits the pod in all but its GPUs.
    pub fn filter_on(&mut self, pod: &Pod, node: &str) -> ExtenderFilterResult {
        self.see(pod);
        let args = ExtenderArgs { pod: pod.clone(), node_names: vec![node.into()] };
        extender::filter(&self.state, &mut self.queue, args, self.now)
    }

    pub fn steps(&mut self) -> Vec<String> {
        let describe = |step| match step {
            Step::Requeue(pod) => format!("wake {}", pod.uid),
            Step::Preempt { pod, node, victims } => {
                let mut victims: Vec<_> = victims.iter().map(|victim| victim.uid.as_str()).collect();
                victims.sort();
                format!("end [{}] on {node} for {}", victims.join(" "), pod.uid)
            }
        };
        self.queue.steps(&mut self.state, &self.budgets, self.now).into_iter().map(describe).collect()
    }
}
