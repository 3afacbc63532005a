//! What the node controller keeps of each node, and for how long some of that has been true.
//!
//! Durations are measured on the operator's own clock, so they do not depend on a node's. A restart only delays.

use std::{collections::BTreeMap, time::Instant};

use gpushare_api::{
    condition::{self, READY},
    node::{GpuNodeStatus, Health, KEEPER_UP_TO_DATE},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::watch::Key;

/// Why a pod matters to its node.
#[derive(Clone, Debug, PartialEq)]
pub enum PodRole {
    /// It requests GPU memory and has not finished.
    MpsClient,
    Plugin(DaemonPod),
    Keeper(DaemonPod),
    /// The kubelet rejected it for lack of a GPU, and its controller creates a replacement.
    Rejected {
        uid: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DaemonPod {
    pub uid: String,
    pub revision: String,
    pub is_running: bool,
    pub is_ready: bool,
    pub is_terminating: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeLabels {
    pub enabled: bool,
    pub keeper: bool,
    /// The GPU Operator is restarting or replacing the driver.
    pub driver_paused: bool,
}

/// From the node's GpuNode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuNodeFacts {
    pub ready: Option<Condition>,
    pub keeper_up_to_date: Option<Condition>,
    pub is_open: bool,
    pub plugin_is_gone: bool,
    pub gpu_count: usize,
    /// By UUID.
    pub failed: BTreeMap<String, FailedGpu>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FailedGpu {
    pub index: u32,
    /// By the pod's UID: its name, and its containers that hold the GPU.
    pub pods: BTreeMap<String, (Key, Vec<String>)>,
}

impl GpuNodeFacts {
    pub fn of(status: &GpuNodeStatus) -> Self {
        let failed = status.gpus.iter().filter(|gpu| gpu.health == Health::Failed).map(|gpu| {
            let mut failed = FailedGpu { index: gpu.index, pods: BTreeMap::new() };
            for tenant in &gpu.tenants {
                let new = || (Key::new(&tenant.namespace, &tenant.pod), Vec::new());
                failed.pods.entry(tenant.pod_uid.clone()).or_insert_with(new).1.push(tenant.container.clone());
            }
            (gpu.uuid.clone(), failed)
        });
        Self {
            ready: condition::find(&status.conditions, READY).cloned(),
            keeper_up_to_date: condition::find(&status.conditions, KEEPER_UP_TO_DATE).cloned(),
            is_open: status.is_open(),
            plugin_is_gone: status.plugin_is_gone(),
            gpu_count: status.gpus.len(),
            failed: failed.collect(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    /// None if there is no such Node.
    pub labels: Option<NodeLabels>,
    pub gpu_node: Option<GpuNodeFacts>,
    pub pods: BTreeMap<Key, PodRole>,
    /// By the GPU's UUID.
    pub failed_since: BTreeMap<String, Instant>,
    /// Since when no plugin has stood behind what the GpuNode says.
    pub stale_since: Option<Instant>,
    pub keeper_ready_since: Option<Instant>,
    /// The UID of the keeper that is being deleted. It counts against the budget before the watch shows that.
    pub replacing: Option<String>,
    /// For a pod on a failed GPU, by its UID and whether it could be evicted: when to attend to it again.
    pub next_attempt: BTreeMap<(String, bool), Instant>,
}

impl NodeFacts {
    pub fn is_enabled(&self) -> bool {
        self.labels.as_ref().is_some_and(|labels| labels.enabled)
    }

    pub fn has_clients(&self) -> bool {
        self.pods.values().any(|role| *role == PodRole::MpsClient)
    }

    pub fn plugins(&self) -> impl Iterator<Item = &DaemonPod> {
        self.pods.values().filter_map(|role| if let PodRole::Plugin(plugin) = role { Some(plugin) } else { None })
    }

    pub fn keepers(&self) -> impl Iterator<Item = (&Key, &DaemonPod)> {
        self.pods.iter().filter_map(|(key, role)| if let PodRole::Keeper(pod) = role { Some((key, pod)) } else { None })
    }

    /// Starts and stops the timers. Call it after each change.
    pub fn observe(&mut self, now: Instant) {
        let none = BTreeMap::new();
        let failed = self.gpu_node.as_ref().map_or(&none, |gpu_node| &gpu_node.failed);
        self.failed_since.retain(|uuid, _| failed.contains_key(uuid));
        for uuid in failed.keys() {
            self.failed_since.entry(uuid.clone()).or_insert(now);
        }
        self.next_attempt.retain(|(uid, _), _| failed.values().any(|gpu| gpu.pods.contains_key(uid)));

        // A plugin that has never served is not ready, and its GpuNode says why. One that hangs or is on a node that is
        // down is not ready either.
        let is_stale = self.gpu_node.as_ref().is_some_and(|gpu_node| {
            let is_alive = |plugin: &DaemonPod| if gpu_node.is_open { plugin.is_ready } else { plugin.is_running };
            !gpu_node.plugin_is_gone && !self.plugins().any(is_alive)
        });
        self.stale_since = is_stale.then(|| self.stale_since.unwrap_or(now));

        let keeper_is_ready = self.keepers().any(|(_, keeper)| keeper.is_ready && !keeper.is_terminating);
        self.keeper_ready_since = keeper_is_ready.then(|| self.keeper_ready_since.unwrap_or(now));
        let is_spared = |keeper: &DaemonPod| keeper.is_running && self.has_clients();
        if !self.keepers().any(|(_, keeper)| Some(&keeper.uid) == self.replacing.as_ref() && !is_spared(keeper)) {
            self.replacing = None;
        }
    }
}
