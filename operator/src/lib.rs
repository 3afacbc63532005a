//! The cluster-wide part of gpushare: one program with three subcommands. Decisions are pure functions over plain
//! data, and I/O stays at the edge.
//!
//! In the order that a pod meets them:
//!
//! 1. [`serve`] runs the [`webhook`], where [`admission`] turns the pod's label `gpushare.dev/share` into a GPU request
//!    and a sidecar.
//! 2. [`placement`] is the extender of a second kube-scheduler. It chooses the pod's GPU and binds it.
//! 3. [`serve`] also runs the [`controllers`], on the replica that wins the `leader_election`. They write each
//!    GpuShare's status and look after the GPU nodes.
//!
//! `uninstall_check` lets the webhook refuse an uninstall, and [`clean_up`] runs after one.
//! The other modules are plumbing that these share.

#![forbid(unsafe_code)]

pub mod admission;
pub mod clean_up;
pub mod controllers;
mod leader_election;
pub mod metrics;
pub mod placement;
pub mod process;
mod request_limits;
pub mod serve;
mod uninstall_check;
pub mod watch;
pub mod webhook;
mod write;

/// The name of the operator's Deployment, Service, Lease and webhook configurations, and its field manager.
const OPERATOR: &str = "gpushare-operator";
