//! The GpuShare controller. It writes each share's status, from the share, its pods and the GpuNodes.
//!
//! `index` groups what `pod` and `gpus` keep of those objects by share, `status` builds one share's status from that,
//! and `reconciler` writes it if it has changed. `usage_queue` delays the writes that change only usage figures.
//! `metrics` reports the same counts to Prometheus.

mod gpus;
mod index;
mod metrics;
mod pod;
mod reconciler;
mod status;
mod usage_queue;

pub use self::{index::ShareIndex, metrics::ShareMetrics, reconciler::ShareReconciler};
