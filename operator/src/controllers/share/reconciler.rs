//! Writes the status of one GpuShare, if the index says that it has changed.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use gpushare_api::GpuShare;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client, api::Patch};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde_json::json;
use tokio::time::sleep;

use super::index::{ShareIndex, StatusUpdate};
use crate::{controllers::runner, watch::Key, write};

const CONCURRENCY: u16 = 4;
/// With [`CONCURRENCY`], this limits the writes to 50 a second.
const PAUSE_AFTER_WRITE: Duration = Duration::from_millis(80);

#[derive(Clone)]
pub struct ShareReconciler {
    client: Client,
    index: Arc<Mutex<ShareIndex>>,
    writes: Family<[(&'static str, &'static str); 1], Counter>,
}

impl ShareReconciler {
    pub fn new(client: &Client, index: Arc<Mutex<ShareIndex>>, registry: &mut Registry) -> Self {
        let writes = Family::default();
        registry.register("status_writes", "Writes of a GpuShare's status, by outcome", writes.clone());
        Self { client: client.clone(), index, writes }
    }

    pub async fn run(&self) {
        runner::run::<GpuShare, _>(self.index.clone(), CONCURRENCY, |key| self.clone().reconcile(key)).await;
    }

    async fn reconcile(self, key: Key) -> anyhow::Result<()> {
        let Some(update) = self.index.lock().unwrap().next_update(&key, Timestamp::now()) else { return Ok(()) };
        let outcome = self.write_status(&key, update).await.context("write its status");
        self.writes.get_or_create(&[("outcome", write::outcome(&outcome))]).inc();
        sleep(PAUSE_AFTER_WRITE).await;
        outcome
    }

    async fn write_status(&self, key: &Key, update: StatusUpdate) -> anyhow::Result<()> {
        let patch = Patch::<()>::Json(serde_json::from_value(json!([
            {"op": "test", "path": "/metadata/uid", "value": update.uid},
            {"op": "add", "path": "/status", "value": update.status},
        ]))?);
        let shares = Api::<GpuShare>::namespaced(self.client.clone(), &key.namespace);
        write::unless_gone(shares.patch_status(&key.name, &write::as_operator(), &patch)).await
    }
}
