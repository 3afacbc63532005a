//! The device plugin. It connects Kubernetes to `gpushare_node`, which has a *monitor* for each GPU: a task that checks
//! the GPU's health, enforces memory limits and recovers from faults.
//!
//! [`run`] starts a set of tasks that share one `state`. These write to it:
//!
//! - `watch` follows the node and its pods, and asks `pod_resources` which container has which GPU. The kubelet's
//!   answer and its `checkpoint` are enough while the API server is down. It also has `injection` work out how the
//!   driver reaches a container.
//! - `gpus` starts a monitor for each GPU, and `frontend` stores each monitor's status. `cgroup` tells a monitor which
//!   container a process is in.
//!
//! These read from it:
//!
//! - `kubelet` serves the device plugin API. Its answers come from [`allocation`], and `access` says which pods may
//!   use a GPU.
//! - `report` writes the GpuNode, events and metrics.
//! - `sidecar_socket` tells each pod's sidecar about its GPU.
//!
//! `state_files` restores the plugin's files on the node if they are deleted.
//!
//! For a new pod the kubelet calls `GetPreferredAllocation` and `Allocate` once. Before every start of a container it
//! calls `PreStartContainer`, which returns when the GPU's monitor says that the container may start.

#![forbid(unsafe_code)]

mod access;
pub mod allocation;
mod cgroup;
mod checkpoint;
pub mod config;
#[cfg(test)]
mod fixtures;
mod frontend;
mod gpus;
mod injection;
mod kubelet;
mod pod_resources;
mod proto;
mod report;
pub mod run;
mod sidecar_socket;
mod state;
mod state_files;
mod tasks;
mod watch;
