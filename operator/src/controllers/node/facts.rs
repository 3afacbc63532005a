//! What the node controller keeps of each node, and for how long some of that has been true.
//!
//! Durations are measured on the operator's own clock, so they do not depend on a node's. A restart only delays.

use std::{collections::BTreeMap, time::Instant};

use gpushare_api::{
    condition::{self, READY},
    gpu_model,
    node::{Gpu, GpuNodeSpec, GpuNodeStatus, Health, KEEPER_UP_TO_DATE, Tenant},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::eviction::Cause;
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
    /// Those that name a GPU model.
    pub models: BTreeMap<String, String>,
}

/// From the node's GpuNode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuNodeFacts {
    pub ready: Option<Condition>,
    pub keeper_up_to_date: Option<Condition>,
    /// Its spec cordons or reserves a GPU.
    pub has_settings: bool,
    pub is_open: bool,
    pub plugin_is_gone: bool,
    pub gpu_count: usize,
    /// By UUID.
    pub failed: BTreeMap<String, GpuPods>,
    /// By UUID, the GPUs that are being drained. Blocked pods are left out: their replacements could land there again.
    pub draining: BTreeMap<String, GpuPods>,
    /// The labels that the Node should have for its GPUs' models.
    pub model_labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuPods {
    pub index: u32,
    /// By the pod's UID: its name, and its containers that hold the GPU.
    pub pods: BTreeMap<String, (Key, Vec<String>)>,
}

impl GpuPods {
    fn of<'a>(gpu: &Gpu, tenants: impl Iterator<Item = &'a Tenant>) -> (String, Self) {
        let mut found = Self { index: gpu.index, pods: BTreeMap::new() };
        for tenant in tenants {
            let new = || (Key::new(&tenant.namespace, &tenant.pod), Vec::new());
            found.pods.entry(tenant.pod_uid.clone()).or_insert_with(new).1.push(tenant.container.clone());
        }
        (gpu.uuid.clone(), found)
    }
}

impl GpuNodeFacts {
    pub fn of(spec: &GpuNodeSpec, status: &GpuNodeStatus) -> Self {
        let failed = status.gpus.iter().filter(|gpu| gpu.health == Health::Failed);
        let draining = status.gpus.iter().filter(|gpu| spec.gpu(gpu.index).drain);
        let mut models = BTreeMap::<_, u32>::new();
        for label in status.gpus.iter().filter_map(|gpu| gpu_model::label(&gpu.model)) {
            *models.entry(label).or_default() += 1;
        }
        Self {
            ready: condition::find(&status.conditions, READY).cloned(),
            keeper_up_to_date: condition::find(&status.conditions, KEEPER_UP_TO_DATE).cloned(),
            has_settings: !spec.gpus.is_empty(),
            is_open: status.is_open(),
            plugin_is_gone: status.plugin_is_gone(),
            gpu_count: status.gpus.len(),
            failed: failed.map(|gpu| GpuPods::of(gpu, gpu.tenants.iter())).collect(),
            draining: draining
                .map(|gpu| GpuPods::of(gpu, gpu.tenants.iter().filter(|t| t.blocked.is_none())))
                .collect(),
            model_labels: models.into_iter().map(|(label, count)| (label, count.to_string())).collect(),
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
    /// For a pod that must leave its GPU, by its UID and the cause: when to attend to it again.
    pub next_attempt: BTreeMap<(String, Cause), Instant>,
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
        let draining = self.gpu_node.as_ref().map_or(&none, |gpu_node| &gpu_node.draining);
        self.next_attempt.retain(|(uid, cause), _| {
            let gpus = if *cause == Cause::Drain { draining } else { failed };
            gpus.values().any(|gpu| gpu.pods.contains_key(uid))
        });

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
