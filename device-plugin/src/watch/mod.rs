//! Fills in the state from the API server and the kubelet: the [`node`]'s labels, the spec of its [`gpu_node`], and the
//! [`allocations`] of its [`pods`]. [`injection`] follows the node's container runtime.

pub mod allocations;
pub mod gpu_node;
pub mod injection;
pub mod node;
pub mod pods;

use std::time::Duration;

/// How long a starting plugin waits for the API server before it goes on with what the kubelet knows.
const API_START_TIMEOUT: Duration = Duration::from_secs(2);
