//! Watches the node's GpuNode for its spec, in which an administrator cordons and reserves GPUs.

use std::sync::Arc;

use futures::StreamExt;
use gpushare_api::GpuNode;
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher},
};
use tokio::time::sleep;
use tracing::warn;

use super::API_START_TIMEOUT;
use crate::state::Plugin;

pub async fn watch(plugin: Arc<Plugin>) {
    let give_up_waiting = async {
        sleep(API_START_TIMEOUT).await;
        plugin.state.send_modify(|state| _ = state.gpu_node_spec.get_or_insert_default());
    };
    let follow = async {
        let api = Api::<GpuNode>::all(plugin.client.clone());
        let mut objects = watcher::watch_object(api, &plugin.config.node_name).default_backoff().boxed();
        while let Some(object) = objects.next().await {
            match object {
                Ok(object) => {
                    let spec = object.map(|object| object.spec).unwrap_or_default();
                    plugin.update(|state| &mut state.gpu_node_spec, Some(spec));
                }
                Err(error) => warn!("watching the GpuNode: {error}"),
            }
        }
    };
    tokio::join!(give_up_waiting, follow);
}
