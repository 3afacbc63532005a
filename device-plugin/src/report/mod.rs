//! What the plugin tells the cluster: its GpuNode, events and metrics.

pub mod blocked;
pub mod compute_limits;
pub mod event_text;
pub mod events;
pub mod metrics;
mod missing;
mod pacing;
mod sharing;
pub mod status;
pub mod writer;
