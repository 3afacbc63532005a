//! Watches the Node for its label `gpushare.dev/mode`, which allows only shares or only whole GPUs, and looks for signs
//! that another device plugin hands out its GPUs.

use std::{fs, os::unix::net::UnixStream, path::Path, sync::Arc, time::Duration};

use futures::StreamExt;
use gpushare_api::{names::MODE_LABEL, node::Mode};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use tokio::time::timeout;
use tracing::warn;

use crate::state::Plugin;

/// How the resources of NVIDIA's plugin, HAMi, Volcano and Alibaba's plugin begin.
const OTHER_PLUGINS_RESOURCES: [&str; 4] = ["nvidia.com/gpu", "nvidia.com/mig-", "volcano.sh/vgpu-", "aliyun.com/gpu-"];

pub async fn watch(plugin: Arc<Plugin>) {
    let config = watcher::Config::default().fields(&format!("metadata.name={}", plugin.config.node_name));
    let mut nodes =
        watcher(Api::<Node>::all(plugin.client.clone()), config).default_backoff().applied_objects().boxed();
    let mut latest = None;
    loop {
        match timeout(Duration::from_secs(2), nodes.next()).await {
            Ok(Some(Ok(node))) => {
                let mode = fixed_mode(&node).inspect_err(|error| warn!("{error}")).unwrap_or_default();
                plugin.update(|state| &mut state.fixed_mode, mode);
                latest = Some(node);
            }
            Ok(Some(Err(error))) => warn!("watching the node: {error}"),
            Ok(None) => return,
            Err(_) => {}
        }
        if let Some(node) = &latest {
            let other_plugin = other_plugins_resource(node, &plugin.config.whole_resource)
                .or_else(|| other_plugins_socket(&plugin.config.device_plugin_dir));
            plugin.update(|state| &mut state.other_plugin, other_plugin);
            plugin.update(|state| &mut state.node_uid, node.uid());
        }
    }
}

fn fixed_mode(node: &Node) -> Result<Option<Mode>, String> {
    match node.labels().get(MODE_LABEL).map(|mode| mode.to_lowercase()).as_deref() {
        None | Some("") => Ok(None),
        Some("whole") => Ok(Some(Mode::Whole)),
        Some("shared") => Ok(Some(Mode::Shared)),
        Some(other) => Err(format!("ignoring the label {MODE_LABEL}={other}: it must be whole or shared")),
    }
}

fn other_plugins_resource(node: &Node, ours: &str) -> Option<String> {
    let (name, _) = node.status.as_ref()?.allocatable.as_ref()?.iter().find(|(name, amount)| {
        *name != ours && amount.0 != "0" && OTHER_PLUGINS_RESOURCES.iter().any(|start| name.starts_with(start))
    })?;
    Some(format!("the node offers {name}"))
}

/// Finds another plugin even when its resource has the name that ours was given.
fn other_plugins_socket(dir: &Path) -> Option<String> {
    fs::read_dir(dir).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        (name.starts_with("nvidia") && UnixStream::connect(entry.path()).is_ok())
            .then(|| format!("it listens on {name:?}"))
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_mode_label_is_read_in_any_letter_case() {
        let mode = |value| fixed_mode(&from_value(json!({"metadata": {"labels": {MODE_LABEL: value}}})).unwrap());
        assert_eq!((mode("Whole"), mode("shared")), (Ok(Some(Mode::Whole)), Ok(Some(Mode::Shared))));
        assert!(mode("both").unwrap_err().contains("whole or shared"));
    }

    #[test]
    fn a_gpu_resource_that_is_not_ours_shows_another_plugin() {
        let other_plugin = |amount, ours| {
            other_plugins_resource(
                &from_value(json!({"status": {"allocatable": {"nvidia.com/gpu": amount}}})).unwrap(),
                ours,
            )
        };
        assert_eq!(other_plugin("2", "gpushare.dev/gpu").unwrap(), "the node offers nvidia.com/gpu");
        assert_eq!((other_plugin("0", "gpushare.dev/gpu"), other_plugin("2", "nvidia.com/gpu")), (None, None));
    }

    #[test]
    fn a_socket_that_nothing_listens_on_shows_no_other_plugin() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("nvidia-old.sock"), "").unwrap();
        assert_eq!(other_plugins_socket(dir.path()), None);
        let _listener = UnixListener::bind(dir.path().join("nvidia-gpu.sock")).unwrap();
        assert!(other_plugins_socket(dir.path()).unwrap().contains("nvidia-gpu.sock"));
    }
}
