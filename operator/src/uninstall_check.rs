//! Creates the ConfigMap by which the webhook learns of an uninstall. The chart's pre-delete hook has the same name, so
//! Helm asks to delete this one before it changes anything else.

use std::time::Duration;

use gpushare_api::names::COMPONENT_LABEL;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::Patch};
use serde_json::json;
use tokio::time::sleep;
use tracing::warn;

use crate::write;

pub const NAME: &str = "gpushare-uninstall-check";
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// Returns once it exists. It is not created again later, which could fail an uninstall that has just deleted it.
pub async fn create(client: Client) {
    let labels = json!({"app.kubernetes.io/name": "gpushare", COMPONENT_LABEL: "uninstall-check"});
    let config_map = Patch::Apply(json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": NAME, "labels": labels},
        "data": {"purpose": "This cannot be deleted while share pods run, which stops `helm uninstall`."},
    }));
    let api = Api::<ConfigMap>::default_namespaced(client);
    while let Err(error) = api.patch(NAME, &write::as_operator().force(), &config_map).await {
        warn!("cannot create the ConfigMap {NAME}: {error}");
        sleep(RETRY_INTERVAL).await;
    }
}
