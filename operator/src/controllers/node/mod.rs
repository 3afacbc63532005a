//! The GPU node controller. In come Nodes, GpuNodes, pods and the revisions of the keeper's DaemonSet. Out go:
//!
//! - the node label `gpushare.dev/keeper`, which keeps the keeper (and so MPS) on a node until its last share pod is
//!   gone, and after that the deletion of the GpuNode of a node that is no longer enabled;
//! - the deletion of an outdated keeper once its node has no share pods, and the condition `KeeperUpToDate`;
//! - the deletion of GPU pods that a kubelet rejected.
//!
//! `index` gathers each node's facts, `actions` decides what to do about them, and `reconciler` does it.

mod actions;
mod index;
mod reconciler;

pub use self::{
    index::{KEEPER_COMPONENT, NodeIndex},
    reconciler::{NodeReconciler, set_keeper_label},
};
