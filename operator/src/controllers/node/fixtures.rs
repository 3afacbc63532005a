//! Plain data for the unit tests.

use std::time::{Duration, Instant};

use super::{
    facts::{DaemonPod, GpuNodeFacts, NodeFacts, NodeLabels, PodRole},
    settings::{Budget, NodeSettings},
};
use crate::watch::Key;

/// The chart's defaults.
pub const SETTINGS: NodeSettings = NodeSettings {
    max_unavailable: Budget::Percent(10),
    eviction: true,
    evict_after_seconds: 30,
    max_failed_percent: 50,
};

/// Gives the time at any second after its creation.
pub fn clock() -> impl Fn(u64) -> Instant {
    let start = Instant::now();
    move |seconds| start + Duration::from_secs(seconds)
}

pub fn running(revision: &str) -> DaemonPod {
    DaemonPod { uid: "uid".into(), revision: revision.into(), is_running: true, is_ready: true, is_terminating: false }
}

/// An enabled node with these pods, whose GpuNode is ready and has two GPUs.
pub fn node(roles: &[PodRole]) -> NodeFacts {
    let pods = roles.iter().enumerate().map(|(index, role)| (Key::new("ns", index.to_string()), role.clone()));
    NodeFacts {
        labels: Some(NodeLabels { enabled: true, keeper: true, ..NodeLabels::default() }),
        gpu_node: Some(GpuNodeFacts { is_open: true, gpu_count: 2, ..GpuNodeFacts::default() }),
        pods: pods.collect(),
        ..NodeFacts::default()
    }
}
