//! The types and names that every part of gpushare agrees on. Nothing here does I/O.
//!
//! - [`share`] and [`share_status`]: the `GpuShare` that users write, and what the operator reports of it.
//! - [`node`]: the `GpuNode` that each device plugin writes.
//! - [`pod`]: what a pod requests. [`record`] and [`plan`]: what admission and placement write into its annotations.
//! - [`compute_limit`]: which compute limits are safe on which GPU.
//! - [`names`], [`condition`] and [`reason`]: labels, variables and paths, and the parts of conditions and events.

#![forbid(unsafe_code)]

pub mod compute_limit;
pub mod condition;
pub mod names;
pub mod node;
pub mod plan;
pub mod pod;
pub mod reason;
pub mod record;
pub mod share;
pub mod share_status;
pub mod size;

pub use node::GpuNode;
pub use share::{GpuShare, GpuShareSpec};
pub use size::Size;
