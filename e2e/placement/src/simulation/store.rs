//! The simulated API server's objects, and the watches on its pods. Each watch keeps its own order, and may lag by any
//! amount.

use std::collections::{BTreeMap, VecDeque};

use gpushare_api::{GpuNode, pod::has_ended};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use kube::ResourceExt;

/// What a kubelet's watch delivers.
pub enum KubeletEvent {
    Admit(Box<Pod>),
    Delete { uid: String },
}

#[derive(Default)]
pub struct Store {
    /// By node; those that are not bound are under the empty name.
    pods: BTreeMap<String, Vec<Pod>>,
    pub gpu_nodes: BTreeMap<String, GpuNode>,
    pub leases: BTreeMap<String, Lease>,
    version: u64,
    /// Placement's watch: a name, and the pod unless it has ended or is gone.
    pub watch: VecDeque<(String, Option<Pod>)>,
    /// Each kubelet's watch.
    pub kubelet_watches: BTreeMap<String, VecDeque<KubeletEvent>>,
}

pub fn node_of(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

pub fn uid_of(pod: &Pod) -> &str {
    pod.metadata.uid.as_deref().unwrap_or_default()
}

fn is_named(pod: &Pod, name: &str) -> bool {
    pod.metadata.name.as_deref() == Some(name)
}

impl Store {
    pub fn all(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().flatten()
    }

    pub fn on(&self, node: &str) -> &[Pod] {
        self.pods.get(node).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, name: &str) -> Option<&Pod> {
        self.all().find(|pod| is_named(pod, name))
    }

    pub fn create(&mut self, mut pod: Pod) {
        self.version += 1;
        pod.metadata.resource_version = Some(self.version.to_string());
        self.watch.push_back((pod.name_any(), (!has_ended(&pod)).then(|| pod.clone())));
        self.pods.entry(node_of(&pod).into()).or_default().push(pod);
    }

    /// Changes the pod if `holds` is true of it, and returns whether it did.
    pub fn update(&mut self, name: &str, holds: impl Fn(&Pod) -> bool, change: impl FnOnce(&mut Pod)) -> bool {
        let Some(mut pod) = self.take(name, holds) else { return false };
        let was_bound = !node_of(&pod).is_empty();
        change(&mut pod);
        if !was_bound && !node_of(&pod).is_empty() {
            self.kubelet_watches
                .entry(node_of(&pod).into())
                .or_default()
                .push_back(KubeletEvent::Admit(pod.clone().into()));
        }
        self.create(pod);
        true
    }

    pub fn delete(&mut self, name: &str) {
        let Some(pod) = self.take(name, |_| true) else { return };
        self.watch.push_back((name.into(), None));
        if !node_of(&pod).is_empty() {
            self.kubelet_watches
                .entry(node_of(&pod).into())
                .or_default()
                .push_back(KubeletEvent::Delete { uid: uid_of(&pod).into() });
        }
    }

    /// Stores the Lease unless it has changed since it was read, and returns it with its new resource version.
    pub fn put_lease(&mut self, mut lease: Lease) -> Option<Lease> {
        if self.leases.get(&lease.name_any()).and_then(Lease::resource_version) != lease.resource_version() {
            return None;
        }
        self.version += 1;
        lease.metadata.resource_version = Some(self.version.to_string());
        self.leases.insert(lease.name_any(), lease.clone());
        Some(lease)
    }

    fn take(&mut self, name: &str, holds: impl Fn(&Pod) -> bool) -> Option<Pod> {
        self.pods.values_mut().find_map(|pods| {
            let index = pods.iter().position(|pod| is_named(pod, name) && holds(pod))?;
            Some(pods.swap_remove(index))
        })
    }
}
