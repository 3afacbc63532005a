//! The types and names that every part of gpushare agrees on. Nothing here does I/O.
//!
//! - [`share`] and [`share_status`]: the `GpuShare` that users write, and what is reported of it.
//! - [`node`]: the `GpuNode` that each device plugin writes.
//! - [`record`] and [`pod`]: what a pod was admitted with, and what it asks of a node.
//! - [`compute_limit`]: which compute limits are safe on which GPU.

#![forbid(unsafe_code)]

pub mod compute_limit;
pub mod condition;
pub mod names;
pub mod node;
pub mod pod;
pub mod record;
pub mod share;
pub mod share_status;
pub mod size;

pub use node::GpuNode;
pub use share::{GpuShare, GpuShareSpec};
pub use size::Size;
