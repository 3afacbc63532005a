//! Reports to Prometheus what no device plugin can: that it has gone, and that eviction is paused.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType::Gauge, gauge::ConstGauge},
};

use super::index::NodeIndex;

pub struct NodeMetrics(pub Arc<Mutex<NodeIndex>>);

impl fmt::Debug for NodeMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodeMetrics").finish_non_exhaustive()
    }
}

/// The labels are object names, which need no escaping.
impl Collector for NodeMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let index = self.0.lock().unwrap();
        let help = "1 if so many GPUs are failed that their pods are not evicted";
        let paused = encoder.encode_descriptor("eviction_paused", help, None, Gauge)?;
        ConstGauge::new(u32::from(index.is_eviction_paused())).encode(paused)?;

        let help = "1 if an enabled node's device plugin has gone, so that its GPUs' health is unknown";
        let mut family = encoder.encode_descriptor("node_plugin_gone", help, None, Gauge)?;
        for (key, gpu_node) in index.gpu_nodes() {
            let labels = [("node", key.name.as_str())];
            ConstGauge::new(u32::from(gpu_node.plugin_is_gone)).encode(family.encode_family(&labels)?)?;
        }
        Ok(())
    }
}
