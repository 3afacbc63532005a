//! Tells each pod that may not start on its GPU why, once for each run of the plugin.

use std::{collections::BTreeSet, sync::Arc};

use gpushare_api::{node::GpuNodeStatus, reason::EventReason};
use tokio::sync::watch;

use super::events::{EventSender, EventText};
use crate::state::Plugin;

pub async fn warn(plugin: Arc<Plugin>, mut stored: watch::Receiver<GpuNodeStatus>) -> anyhow::Result<()> {
    let mut events = EventSender::new(plugin.clone());
    let mut warned = BTreeSet::new();
    loop {
        stored.changed().await?;
        let status = stored.borrow_and_update().clone();
        let before = std::mem::take(&mut warned);
        for tenant in status.gpus.into_iter().flat_map(|gpu| gpu.tenants) {
            let Some(why) = tenant.blocked else { continue };
            let allocation = plugin.state.borrow().allocations().iter().find(|a| a.pod_uid == tenant.pod_uid).cloned();
            if let Some(allocation) = allocation
                && warned.insert(tenant.pod_uid.clone())
                && !before.contains(&tenant.pod_uid)
            {
                let text = EventText::new(EventReason::GpuUnavailable, "BlockStart", format!("{why}."));
                events.warn_pod_now(&allocation, &text);
            }
        }
    }
}
