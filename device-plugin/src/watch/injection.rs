//! Keeps the plan by which the driver reaches a container up to date. The GPU Operator, for one, sets the container
//! runtime up only after the driver has appeared.

use std::{sync::Arc, time::Duration};

use gpushare_api::node::Health;
use gpushare_node::driver::Driver;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::{injection::Inspector, state::Plugin};

const INTERVAL: Duration = Duration::from_secs(5);

/// Makes the first plan. Returns the task that makes the later ones, and never finishes.
pub async fn start(plugin: Arc<Plugin>, driver: Driver) -> impl Future<Output = ()> {
    let mut inspector = Inspector::new(plugin.config.clone(), driver);
    inspect(&plugin, &mut inspector).await;
    async move {
        loop {
            sleep(INTERVAL).await;
            inspect(&plugin, &mut inspector).await;
        }
    }
}

async fn inspect(plugin: &Plugin, inspector: &mut Inspector) {
    // A GPU that has failed is not offered, and may have lost its device node.
    let gpus: Vec<_> = {
        let state = plugin.state.borrow();
        state.gpus.values().filter(|gpu| gpu.health != Health::Failed).map(|gpu| gpu.info.clone()).collect()
    };
    let problem = match inspector.plan(&gpus).await {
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
