//! Watches the Node for its label `gpushare.dev/mode`, which allows only shares or only whole GPUs, and for the GPUs
//! that an administrator has removed. Looks for signs that another device plugin hands out its GPUs.

use std::{fs, os::unix::net::UnixStream, path::Path, sync::Arc, time::Duration};

use futures::StreamExt;
use gpushare_api::{
    names::{MODE_LABEL, REMOVED_GPUS_ANNOTATION},
    node::Mode,
};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::API_START_TIMEOUT;
use crate::{checkpoint::Checkpoint, state::Plugin};

/// How the resources of NVIDIA's plugin, HAMi, Volcano and Alibaba's plugin begin.
const OTHER_PLUGINS_RESOURCES: [&str; 4] = ["nvidia.com/gpu", "nvidia.com/mig-", "volcano.sh/vgpu-", "aliyun.com/gpu-"];
/// Between two searches for another plugin's socket.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub async fn watch(plugin: Arc<Plugin>) {
    let config = watcher::Config::default().fields(&format!("metadata.name={}", plugin.config.node_name));
    let mut nodes =
        watcher(Api::<Node>::all(plugin.client.clone()), config).default_backoff().applied_objects().boxed();
    let (mut latest, mut next_check) = (None, Instant::now() + API_START_TIMEOUT);
    loop {
        match timeout_at(next_check, nodes.next()).await {
            Ok(Some(Ok(node))) => {
                let mode = fixed_mode(&node).inspect_err(|error| warn!("{error}")).unwrap_or_default();
                plugin.update(|state| &mut state.fixed_mode, mode);
                plugin.update(|state| &mut state.removed_gpus, removed_gpus(&node));
                latest = Some(node);
            }
            Ok(Some(Err(error))) => warn!("watching the node: {error}"),
            Ok(None) => return,
            Err(_) => {}
        }
        let dir = &plugin.config.device_plugin_dir;
        let offered = match &latest {
            Some(node) => offered_resources(node),
            None if Instant::now() < next_check => continue,
            None => Checkpoint::read(dir).offered_resources().cloned().collect(),
        };
        let other_plugin =
            other_plugins_resource(&offered, &plugin.config.whole_resource).or_else(|| other_plugins_socket(dir));
        plugin.update(|state| &mut state.other_plugin, other_plugin);
        plugin.update(|state| &mut state.node_uid, latest.as_ref().and_then(Node::uid));
        plugin.update(|state| &mut state.node_checked, true);
        next_check = Instant::now() + CHECK_INTERVAL;
    }
}

/// The UUIDs in the annotation, spelt as NVML spells them.
fn removed_gpus(node: &Node) -> Vec<String> {
    let text = node.annotations().get(REMOVED_GPUS_ANNOTATION).map(|text| text.to_lowercase()).unwrap_or_default();
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    words.map(|word| format!("GPU-{}", word.trim_start_matches("gpu-"))).collect()
}

fn fixed_mode(node: &Node) -> Result<Option<Mode>, String> {
    match node.labels().get(MODE_LABEL).map(|mode| mode.to_lowercase()).as_deref() {
        None | Some("") => Ok(None),
        Some("whole") => Ok(Some(Mode::Whole)),
        Some("shared") => Ok(Some(Mode::Shared)),
        Some(other) => Err(format!("ignoring the label {MODE_LABEL}={other}: it must be whole or shared")),
    }
}

fn offered_resources(node: &Node) -> Vec<String> {
    let allocatable = node.status.iter().flat_map(|status| status.allocatable.iter().flatten());
    allocatable.filter(|(_, amount)| amount.0 != "0").map(|(name, _)| name.clone()).collect()
}

fn other_plugins_resource(offered: &[String], ours: &str) -> Option<String> {
    let is_theirs =
        |name: &&String| *name != ours && OTHER_PLUGINS_RESOURCES.iter().any(|start| name.starts_with(start));
    Some(format!("the node offers {}", offered.iter().find(is_theirs)?))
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
    fn removed_gpus_are_read_as_people_type_them() {
        let annotations = json!({REMOVED_GPUS_ANNOTATION: "GPU-0a, gpu-1B\n2c,"});
        let node = from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
        assert_eq!(removed_gpus(&node), ["GPU-0a", "GPU-1b", "GPU-2c"]);
    }

    #[test]
    fn a_gpu_resource_that_is_not_ours_shows_another_plugin() {
        let other_plugin = |amount, ours| {
            let node = from_value(json!({"status": {"allocatable": {"nvidia.com/gpu": amount}}})).unwrap();
            other_plugins_resource(&offered_resources(&node), ours)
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
