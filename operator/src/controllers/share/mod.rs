//! The GpuShare controller. It writes each share's status, from the share, its pods, their workloads, the namespace's
//! quotas and the GpuNodes.
//!
//! 1. `pod`, `gpus`, `namespace`, `workload` and `failed_create` say what is kept of each watched object.
//! 2. `index` groups that by share, and `workload_index` by the pods' controller.
//! 3. `room` works out what a share could still get. `refusal` and `blocked` find the workloads that get no pods.
//! 4. `status` builds one share's status from those, and `readiness` its condition `Ready`.
//! 5. `reconciler` writes it if it has changed. `pacing` delays the writes that change only usage or room.
//!
//! `metrics` reports the same counts to Prometheus.

mod blocked;
mod failed_create;
mod gpus;
mod index;
mod metrics;
mod namespace;
mod pacing;
mod pod;
mod readiness;
mod reconciler;
mod refusal;
mod room;
mod status;
mod workload;
mod workload_index;

pub use self::{
    failed_create::FAILED_CREATE, index::ShareIndex, metrics::ShareMetrics, reconciler::ShareReconciler,
    workload::PodController,
};
