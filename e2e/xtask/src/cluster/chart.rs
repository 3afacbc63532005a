//! Installs the chart, and waits until a share pod could start.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{config::NodeConfig, control_plane::kubectl};
use crate::{
    images::WORKLOAD,
    kit::KIT_DIR,
    shell::{Run, cmd, progress, wait_for},
};

const NAMESPACE: &str = "--namespace=gpushare-system";

pub fn install(config: &NodeConfig) -> Result<()> {
    progress("Installing the chart");
    let mut helm = cmd!(
        format!("{KIT_DIR}/bin/helm"),
        "install",
        "gpushare",
        config.artifacts.chart,
        NAMESPACE,
        "--create-namespace"
    );
    helm.args(config.options.set.iter().map(|value| format!("--set={value}"))).read()?;
    progress("Waiting for the node to offer its GPUs");
    wait(config)
}

pub fn wait(config: &NodeConfig) -> Result<()> {
    wait_until_offered(&config.node_name())?;

    let container =
        json!({"name": "probe", "image": WORKLOAD, "resources": {"limits": {"gpushare.dev/memory-gib": 1}}});
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": {"containers": [container]}});
    let file = tempfile::NamedTempFile::new()?;
    serde_json::to_writer(&file, &pod)?;
    // Each call may go to another replica.
    let admit =
        || kubectl().args(["create", "--raw=/api/v1/namespaces/default/pods?dryRun=All", "-f"]).arg(file.path()).read();
    wait_for("the webhook", || admit().and_then(|_| admit()).map(drop))
}

pub fn wait_until_offered(node: &str) -> Result<()> {
    wait_for("the chart's pods and the node's GPUs", || {
        let listed: Value = serde_json::from_str(
            &kubectl().args(["get", "nodes,deployments,daemonsets", NAMESPACE, "-ojson"]).read()?,
        )?;
        // Each call of kubectl takes a tenth of a second of CPU from the pods that it waits for.
        std::thread::sleep(std::time::Duration::from_millis(700));
        for object in listed["items"].as_array().into_iter().flatten() {
            let (name, status) = (&object["metadata"]["name"], &object["status"]);
            let offers = |resource| status["allocatable"][resource].as_str().is_some_and(|amount| amount != "0");
            let count = |value: &Value| value.as_u64().unwrap_or(0);
            let ready = match object["kind"].as_str() {
                _ if status["observedGeneration"] != object["metadata"]["generation"] => false,
                Some("Deployment") => ["replicas", "updatedReplicas", "readyReplicas"]
                    .iter()
                    .all(|field| count(&status[field]) == count(&object["spec"]["replicas"])),
                Some("DaemonSet") => {
                    let rolls = object["spec"]["updateStrategy"]["type"] != "OnDelete";
                    let all = |field| count(&status[field]) == count(&status["desiredNumberScheduled"]);
                    all("numberReady") && (!rolls || all("updatedNumberScheduled"))
                }
                _ => name != node || offers("gpushare.dev/memory-gib") && offers("gpushare.dev/sidecar"),
            };
            ensure!(ready, "{} {name} is not ready", object["kind"]);
        }
        Ok(())
    })
}
