//! The GPU nodes apart from their GPUs: their labels, taints, CPU and host memory. It answers whether the scheduler
//! would let a pod onto one, and says no where it cannot tell.

use std::collections::{BTreeMap, HashMap};

use gpushare_api::{key::Key, names::ENABLED_LABEL, pod};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::constraints::{self, HostResources};
use crate::pod_info::PodInfo;

#[derive(Debug, Default)]
pub struct Hosts {
    nodes: HashMap<String, Host>,
    /// Every bound pod, with or without a GPU. Its node may become a GPU node later.
    pods: HashMap<Key, (String, HostResources)>,
    loads: HashMap<String, Load>,
}

#[derive(Debug)]
struct Host {
    labels: BTreeMap<String, String>,
    /// Those that keep pods off.
    taints: Vec<Taint>,
    allocatable: HostResources,
}

/// What a node's pods take.
#[derive(Debug, Default)]
struct Load {
    requested: HostResources,
    /// For each pod with a required anti-affinity, the pods that it keeps off the node, in whichever namespace.
    repelled: HashMap<Key, Vec<Selector>>,
}

impl Hosts {
    pub fn set_node(&mut self, name: &str, node: Option<&Node>) {
        let Some(node) = node.filter(|node| node.labels().contains_key(ENABLED_LABEL)) else {
            self.nodes.remove(name);
            return;
        };
        let spec = node.spec.as_ref();
        let taints = spec.into_iter().flat_map(|spec| spec.taints.iter().flatten());
        let mut taints: Vec<_> = taints.filter(|taint| taint.effect != "PreferNoSchedule").cloned().collect();
        if spec.is_some_and(|spec| spec.unschedulable == Some(true)) {
            let (key, effect) = ("node.kubernetes.io/unschedulable".into(), "NoSchedule".into());
            taints.push(Taint { key, effect, ..Taint::default() });
        }
        let allocatable =
            HostResources::allocatable(node.status.as_ref().and_then(|status| status.allocatable.as_ref()));
        self.nodes.insert(name.into(), Host { labels: node.labels().clone(), taints, allocatable });
    }

    pub fn set_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        if let Some((node, requests)) = self.pods.remove(key)
            && let Some(load) = self.loads.get_mut(&node)
        {
            load.requested = load.requested.plus(-1, requests);
            load.repelled.remove(key);
            if load.requested == HostResources::default() {
                self.loads.remove(&node);
            }
        }
        let Some(pod) = pod.filter(|pod| !pod::has_ended(pod)) else { return };
        let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()) else { return };
        let (load, requests) = (self.loads.entry(node.clone()).or_default(), HostResources::requested_by(pod));
        load.requested = load.requested.plus(1, requests);
        let selectors = constraints::anti_affinity(pod).iter().filter_map(|term| term.label_selector.clone());
        let selectors: Vec<Selector> = selectors.map(|selector| selector.try_into().unwrap_or_default()).collect();
        if !selectors.is_empty() {
            load.repelled.insert(key.clone(), selectors);
        }
        self.pods.insert(key.clone(), (node, requests));
    }

    /// Whether the node's labels and taints allow the pod. That is all that a replacement needs on the node of the pod
    /// that it replaces, which gives back everything else.
    pub fn admits(&self, pod: &PodInfo, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|host| {
            pod.constraints.selects(node, &host.labels)
                && host.taints.iter().all(|taint| pod.constraints.tolerates(taint))
        })
    }

    /// Whether the pod can run on a node that it is not on, once `arriving` is taken there too.
    pub fn has_room(&self, pod: &PodInfo, node: &str, arriving: HostResources) -> bool {
        let (constraints, load) = (&pod.constraints, self.loads.get(node));
        let needed =
            constraints.requests.plus(1, arriving).plus(1, load.map(|load| load.requested).unwrap_or_default());
        let mut repelled = load.into_iter().flat_map(|load| load.repelled.values().flatten());
        !constraints.needs_own_node
            && !constraints.depends_on_other_pods
            && self.nodes.get(node).is_some_and(|host| host.allocatable.covers(needed))
            && self.admits(pod, node)
            && !repelled.any(|selector| selector.matches(&pod.labels))
    }
}
