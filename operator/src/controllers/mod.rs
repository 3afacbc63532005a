//! The operator's two controllers. Every replica keeps the [`Indexes`] up to date, and only the leader reconciles.
//!
//! - [`share`] writes each GpuShare's status from its pods, their workloads, the quotas and the GpuNodes.
//! - [`node`] keeps the *keeper*, the pod that runs the MPS daemons, on each GPU node while pods need it, replaces an
//!   outdated one, evicts pods from failed GPUs, closes a node whose plugin has gone, and deletes
//!   pods that a kubelet rejected.
//!
//! Each has an index that holds the few fields that it needs, a pure function that decides, and a reconciler that
//! writes. `runner` connects an index and its reconciler to a kube-rs `Controller`.

mod indexes;
pub mod node;
mod runner;
pub mod share;

use kube::Client;
use prometheus_client::registry::Registry;

pub use self::{indexes::Indexes, runner::Index};

pub struct Controllers {
    indexes: Indexes,
    shares: share::ShareReconciler,
    nodes: node::NodeReconciler,
}

impl Controllers {
    pub fn new(client: &Client, no_retries: Client, indexes: &Indexes, registry: &mut Registry) -> Self {
        registry.register_collector(Box::new(share::ShareMetrics(indexes.shares.clone())));
        registry.register_collector(Box::new(node::NodeMetrics(indexes.nodes.clone())));
        Self {
            indexes: indexes.clone(),
            shares: share::ShareReconciler::new(client, indexes.shares.clone(), registry),
            nodes: node::NodeReconciler::new(client, no_retries, indexes.nodes.clone(), registry),
        }
    }

    /// Reconciles every object, and then each one that changes. Dropping the future stops all writes.
    pub async fn run(&self) {
        let shares = async {
            self.indexes.wait_until_status_is_known().await;
            self.shares.run().await;
        };
        tokio::join!(shares, self.nodes.run());
    }
}
