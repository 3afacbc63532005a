//! The GPU node controller. It reads Nodes, GpuNodes, pods and the revisions of gpushare's two DaemonSets, and it:
//!
//! - sets the node label `gpushare.dev/keeper`, which keeps the keeper (and so MPS) on a node until its last share pod
//!   is gone;
//! - then deletes the GpuNode, if the node has lost its label `gpushare.dev/enabled`;
//! - replaces outdated keepers within a budget, and writes the condition `KeeperUpToDate` (`keeper`);
//! - evicts the pods of a GPU that stays failed or is being drained (`eviction`);
//! - labels the node with its GPUs' models;
//! - makes a GpuNode whose device plugin has gone say so;
//! - deletes GPU pods that a kubelet rejected.
//!
//! `index` gathers each node's `facts`, `actions` decides what to do about them, and `reconciler` does it.

mod actions;
mod eviction;
mod facts;
#[cfg(test)]
mod fixtures;
mod index;
mod keeper;
mod metrics;
mod reconciler;
mod settings;

pub use self::{
    index::{KEEPER_COMPONENT, NodeIndex, PLUGIN_COMPONENT},
    metrics::NodeMetrics,
    reconciler::{NodeReconciler, patch_labels},
    settings::NodeSettings,
};
