//! The GpuShare controller. In come GpuShares, their pods and the GpuNodes; out goes each share's status.
//!
//! `index` groups what `pod` and `gpus` keep of those objects by share, `status` builds one share's status from that,
//! and `reconciler` writes it if it has changed. `metrics` reports the same counts to Prometheus.

mod gpus;
mod index;
mod metrics;
mod pod;
mod reconciler;
mod status;

pub use self::{index::ShareIndex, metrics::ShareMetrics, reconciler::ShareReconciler};
