//! Keeps the plan by which the driver reaches a container up to date. The GPU Operator, for one, sets the container
//! runtime up only after the driver has appeared.

use std::{sync::Arc, time::Duration};

use gpushare_api::node::Health;
use gpushare_node::{driver::Driver, gpu::GpuInfo};
use tokio::time::timeout;
use tracing::{info, warn};

use crate::{
    injection::Inspector,
    state::{Plugin, State},
};

const INTERVAL: Duration = Duration::from_secs(5);

/// Makes the first plan. Returns the task that makes the later ones, and never finishes.
pub async fn start(plugin: Arc<Plugin>, driver: Driver) -> impl Future<Output = ()> {
    let mut inspector = Inspector::new(plugin.config.clone(), driver);
    let mut changes = plugin.state.subscribe();
    let mut gpus = offered(&changes.borrow());
    inspect(&plugin, &mut inspector, &gpus).await;
    async move {
        loop {
            let _ = timeout(INTERVAL, changes.wait_for(|state| offered(state) != gpus)).await;
            gpus = offered(&changes.borrow());
            // With no GPU to look for, any CDI spec would seem to do. So the plan stands until one is back.
            if !gpus.is_empty() {
                inspect(&plugin, &mut inspector, &gpus).await;
            }
        }
    }
}

/// A GPU that has failed is not offered, and may have lost its device node.
fn offered(state: &State) -> Vec<GpuInfo> {
    state.gpus.values().filter(|gpu| gpu.health != Health::Failed).map(|gpu| gpu.info.clone()).collect()
}

async fn inspect(plugin: &Plugin, inspector: &mut Inspector, gpus: &[GpuInfo]) {
    let problem = match inspector.plan(gpus).await {
        Ok(plan) => {
            if plugin.state.borrow().injection.as_ref().is_none_or(|old| old.method != plan.method) {
                info!(method = plan.method.name(), "chose how the driver reaches a container");
            }
            plugin.update(|state| &mut state.injection, Some(plan));
            None
        }
        Err(error) => Some(format!("{error:#}")),
    };
    if let Some(why) = problem.as_ref().filter(|_| plugin.state.borrow().injection_problem != problem) {
        warn!("no container could get a GPU: {why}");
    }
    plugin.update(|state| &mut state.injection_problem, problem);
}
