//! The types and names that every part of gpushare agrees on. Nothing here does I/O.
//!
//! A *share* is a `GpuShare`: it says how much of one GPU each pod gets that names it in the label
//! `gpushare.dev/share`. *Admission* is the webhook that patches such a pod, and *placement* is the scheduler extender
//! that chooses its GPU.
//!
//! - [`share`] and [`share_status`]: the `GpuShare` that users write, and what the operator reports of it.
//! - [`node`]: the `GpuNode` that each device plugin writes. [`gpu_settings`]: what an administrator sets in it.
//! - [`key`], [`quantity`] and [`gpu_model`]: objects' names, Kubernetes' amounts, and how models are matched.
//! - [`pod`]: what a pod requests. [`record`] and [`plan`]: what admission and placement write into its annotations.
//! - [`isolation`]: which pods may share a GPU. [`whole_gpus`]: which GPUs one container gets together.
//! - [`workload`]: Deployments, Jobs and their like as one type. [`mistake`]: what the webhook and `doctor` warn of.
//! - [`compute_limit`]: which compute limits are safe on which GPU. [`driver`]: which drivers can share one.
//! - [`names`], [`condition`] and [`reason`]: labels, variables and paths, and the parts of conditions and events.
//! - [`gpu`] and [`memory`]: the states of a GPU, and the amounts of memory that follow from a share's size.
//! - [`sidecar`] and [`net`]: what the plugin sends to a sidecar, and the addresses on which servers listen.
//!
//! The modules that use Kubernetes' types need the default feature `kubernetes`. `node/` and the sidecar turn it off.

#![forbid(unsafe_code)]

pub mod compute_limit;
#[cfg(feature = "kubernetes")]
pub mod condition;
pub mod driver;
pub mod gpu;
pub mod gpu_model;
#[cfg(feature = "kubernetes")]
pub mod gpu_settings;
#[cfg(feature = "kubernetes")]
pub mod isolation;
#[cfg(feature = "kubernetes")]
pub mod key;
pub mod memory;
#[cfg(feature = "kubernetes")]
pub mod mistake;
pub mod names;
pub mod net;
#[cfg(feature = "kubernetes")]
pub mod node;
#[cfg(feature = "kubernetes")]
pub mod plan;
#[cfg(feature = "kubernetes")]
pub mod pod;
#[cfg(feature = "kubernetes")]
pub mod quantity;
pub mod reason;
#[cfg(feature = "kubernetes")]
pub mod record;
#[cfg(feature = "kubernetes")]
pub mod share;
#[cfg(feature = "kubernetes")]
pub mod share_status;
pub mod sidecar;
pub mod size;
pub mod whole_gpus;
#[cfg(feature = "kubernetes")]
pub mod workload;

#[cfg(feature = "kubernetes")]
pub use node::GpuNode;
#[cfg(feature = "kubernetes")]
pub use share::{GpuShare, GpuShareSpec};
pub use size::Size;
