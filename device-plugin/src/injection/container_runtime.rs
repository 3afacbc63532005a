//! Asks the node's container runtime whether it has CDI on, and which program runs a pod's containers.
//!
//! Its own answer is used, not its files: those differ between distributions, import others, and may have been changed
//! since it started.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::Value;
use tokio::time::timeout;

use crate::proto::{
    connect,
    cri::{StatusRequest, VersionRequest, runtime_service_client::RuntimeServiceClient},
};

/// Those of k3s and RKE2, k0s, MicroK8s, CRI-O and containerd. The last may be Docker's, so it is tried last.
const SOCKETS: [&str; 5] = [
    "run/k3s/containerd/containerd.sock",
    "run/k0s/containerd.sock",
    "var/snap/microk8s/common/run/containerd.sock",
    "run/crio/crio.sock",
    "run/containerd/containerd.sock",
];
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerRuntime {
    pub has_cdi: bool,
    /// It may reject a spec of a later version than 0.5.0, as early patch releases of containerd 1.7 do.
    pub has_early_cdi: bool,
    /// Empty if it does not say.
    pub cdi_spec_dirs: Vec<PathBuf>,
    /// `None` if it does not say, as CRI-O does not.
    pub handlers: Option<Handlers>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Handlers {
    pub default: String,
    /// The OCI runtime of each handler. It is empty for the standard one.
    pub programs: BTreeMap<String, String>,
}

/// `None` if no runtime answers.
pub async fn ask(host_root: &Path) -> Option<ContainerRuntime> {
    for socket in SOCKETS {
        if let Ok(Ok(runtime)) = timeout(TIMEOUT, ask_at(&host_root.join(socket))).await {
            return Some(runtime);
        }
    }
    None
}

async fn ask_at(socket: &Path) -> anyhow::Result<ContainerRuntime> {
    let mut client = RuntimeServiceClient::new(connect(socket).await?);
    let version = client.version(VersionRequest {}).await?.into_inner();
    if version.runtime_name == "cri-o" {
        return Ok(ContainerRuntime { has_cdi: true, ..ContainerRuntime::default() });
    }
    let info = client.status(StatusRequest { verbose: true }).await?.into_inner().info;
    let config = serde_json::from_str(info.get("config").map_or("", String::as_str))?;
    Ok(containerd(&version.runtime_version, &config))
}

fn containerd(version: &str, config: &Value) -> ContainerRuntime {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let handlers = config["containerd"]["runtimes"].as_object().map(|handlers| Handlers {
        default: text(&config["containerd"]["defaultRuntimeName"]),
        programs: handlers.iter().map(|(name, own)| (name.clone(), text(&own["options"]["BinaryName"]))).collect(),
    });
    let is_release_1 = version.trim_start_matches('v').starts_with("1.");
    ContainerRuntime {
        has_early_cdi: is_release_1,
        // Release 1.6 has no CDI, and from release 2 it is on unless it is turned off.
        has_cdi: config["enableCDI"].as_bool().unwrap_or(!is_release_1),
        cdi_spec_dirs: config["cdiSpecDirs"].as_array().into_iter().flatten().map(|dir| text(dir).into()).collect(),
        handlers,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn containerd_has_cdi_by_default_from_its_second_release() {
        for (version, config, has_cdi) in [
            ("1.6.20~ds1", json!({}), false),
            ("v1.7.27-k3s1", json!({"enableCDI": false}), false),
            ("1.7.24", json!({"enableCDI": true}), true),
            ("v2.1.4", json!({"enableCDI": false}), false),
            ("v2.3.0", json!({"enableCDI": null}), true),
        ] {
            assert_eq!(containerd(version, &config).has_cdi, has_cdi, "{version}");
        }
    }
}
