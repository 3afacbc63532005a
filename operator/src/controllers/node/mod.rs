//! The GPU node controller. It reads Nodes, GpuNodes, pods and the revisions of the keeper's DaemonSet, and it:
//!
//! - sets the node label `gpushare.dev/keeper`, which keeps the keeper (and so MPS) on a node until its last share pod
//!   is gone;
//! - then deletes the GpuNode, if the node has lost its label `gpushare.dev/enabled`;
//! - deletes an outdated keeper once its node has no share pods, and writes the condition `KeeperUpToDate`;
//! - deletes GPU pods that a kubelet rejected.
//!
//! `index` gathers each node's facts, `actions` decides what to do about them, and `reconciler` does it.

mod actions;
mod index;
mod reconciler;

pub use self::{
    index::{KEEPER_COMPONENT, NodeIndex},
    reconciler::{NodeReconciler, set_keeper_label},
};
