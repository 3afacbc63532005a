//! Which GPU a pod gets. The scheduler extender and `kubectl gpushare` both decide with this crate, which does no I/O.
//!
//! [`cluster`] takes Kubernetes' objects, one change at a time. It keeps a [`pod_info`] for each GPU pod, with its
//! [`request`], and a [`node_info`] for each node. From those:
//!
//! - [`node_capacity`] and [`gpu_capacity`] decide where a pod fits, and [`fit_error`] says why it does not.
//! - [`preemption`] chooses the pods to evict for one of higher priority.
//! - [`defrag`] chooses the pods to move to other GPUs, so that a waiting one fits.

#![forbid(unsafe_code)]

pub mod cluster;
pub mod defrag;
pub mod fit_error;
pub mod gpu_capacity;
pub mod node_capacity;
pub mod node_info;
pub mod pod_info;
pub mod preemption;
pub mod request;
