//! Warns each pod, once for each run of the plugin, whose compute limit is not known to be safe on its GPU.

use std::{collections::BTreeSet, sync::Arc};

use gpushare_api::{compute_limit::Safety, node::GpuNodeStatus, reason::EventReason};
use gpushare_node::allocation::AllocationId;
use tokio::sync::watch;

use super::events::{EventSender, EventText};
use crate::state::Plugin;

/// Follows `stored`, the GpuNode's status, because only that knows the defaults that an earlier plugin gave out.
pub async fn warn(plugin: Arc<Plugin>, mut stored: watch::Receiver<GpuNodeStatus>) -> anyhow::Result<()> {
    let mut events = EventSender::new(plugin.clone());
    let mut warned = BTreeSet::new();
    loop {
        stored.changed().await?;
        let status = stored.borrow_and_update().clone();
        let allocations = plugin.state.borrow().allocations().to_vec();
        warned.retain(|id| allocations.iter().any(|allocation| allocation.id() == *id));
        for tenant in status.gpus.into_iter().flat_map(|gpu| gpu.tenants) {
            let reason = match tenant.compute_limit_safety {
                Some(Safety::Unsafe) => EventReason::UnsafeComputeLimit,
                Some(Safety::Untested) => EventReason::UntestedComputeLimit,
                Some(Safety::Safe) | None => continue,
            };
            let id = AllocationId { workload: tenant.pod_uid, container: tenant.container };
            if let Some(allocation) = allocations.iter().find(|allocation| allocation.id() == id)
                && let Some(message) = tenant.compute_limit_message
                && warned.insert(id)
            {
                let message = format!("Container {}: {message}.", allocation.container);
                events.warn_pod_now(allocation, &EventText::new(reason, "CheckComputeLimit", message));
            }
        }
    }
}
