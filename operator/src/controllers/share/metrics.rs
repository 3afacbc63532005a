//! Reports each share's readiness and pod counts to Prometheus, as its stored status has them.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use gpushare_api::condition;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};

use super::index::ShareIndex;

pub struct ShareMetrics(pub Arc<Mutex<ShareIndex>>);

impl fmt::Debug for ShareMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShareMetrics").finish_non_exhaustive()
    }
}

/// The labels are object names, which need no escaping.
impl Collector for ShareMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut shares = Vec::new();
        for (key, status) in self.0.lock().unwrap().statuses() {
            let ready = condition::holds(&status.conditions, condition::READY).into();
            shares.push((key.clone(), [ready, status.running_pods, status.waiting_pods, status.outdated_pods]));
        }
        let gauges = [
            ("share_ready", "1 if the GpuShare's Ready condition is true"),
            ("share_running_pods", "Pods of the GpuShare whose GPU containers have started"),
            ("share_waiting_pods", "Pods of the GpuShare that wait for a GPU or for a container to start"),
            ("share_outdated_pods", "Pods of the GpuShare that were admitted with older settings"),
        ];
        for (index, (name, help)) in gauges.into_iter().enumerate() {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (key, figures) in &shares {
                let labels = [("namespace", key.namespace.as_str()), ("share", key.name.as_str())];
                ConstGauge::new(figures[index]).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
