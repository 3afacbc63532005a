//! Warns each pod, once for each run of the plugin, whose compute limit is not known to be safe on its GPU.

use std::{collections::BTreeSet, sync::Arc};

use gpushare_api::{compute_limit::Safety, node::GpuNodeStatus};
use tokio::sync::watch;

use super::events::Events;
use crate::state::Plugin;

/// Follows `stored`, the GpuNode's status, because only that knows the defaults that an earlier plugin gave out.
pub async fn warn(plugin: Arc<Plugin>, mut stored: watch::Receiver<GpuNodeStatus>) -> anyhow::Result<()> {
    let mut events = Events::new(plugin.clone());
    let mut warned = BTreeSet::new();
    loop {
        stored.changed().await?;
        let status = stored.borrow_and_update().clone();
        let holdings = plugin.state.borrow().holdings().to_vec();
        warned.retain(|key| holdings.iter().any(|holding| holding.key() == *key));
        for tenant in status.gpus.into_iter().flat_map(|gpu| gpu.tenants) {
            let reason = match tenant.compute_limit_safety {
                Some(Safety::Unsafe) => "UnsafeComputeLimit",
                Some(Safety::Untested) => "UntestedComputeLimit",
                Some(Safety::Safe) | None => continue,
            };
            let key = (tenant.pod_uid, tenant.container);
            if let Some(holding) = holdings.iter().find(|holding| holding.key() == key)
                && let Some(message) = tenant.compute_limit_message
                && warned.insert(key)
            {
                events.forget(holding, reason);
                events.warn_pod(holding, reason, format!("Container {}: {message}.", holding.container));
            }
        }
    }
}
