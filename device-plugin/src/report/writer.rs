//! Writes the node's GpuNode when, and only when, it has changed.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use gpushare_api::{
    GpuNode,
    condition::{self, READY},
    node::{GpuNodeStatus, KEEPER_UP_TO_DATE, SlowUsage},
};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::OwnerReference, jiff::Timestamp};
use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::warn;

use super::{missing, pacing::UsagePacing, status};
use crate::state::{Plugin, State};

const FIELD_MANAGER: &str = "gpushare-plugin";
/// For the condition `Ready` alone. With the other manager, such a write would remove the rest of the status.
const CLOSING_FIELD_MANAGER: &str = "gpushare-plugin-closing";
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(100);
/// Between two reads, which notice a GpuNode that was deleted or edited.
const READ_INTERVAL: Duration = Duration::from_secs(15);
const API_TIMEOUT: Duration = Duration::from_secs(10);

/// Until it knows the GPUs and who holds them, a starting plugin leaves the previous plugin's status as it is.
fn is_ready_to_write(state: &State) -> bool {
    state.node_uid.is_some() && state.pods_listed && (state.gpus_listed || matches!(state.driver, Some(Err(_))))
}

/// Keeps the GpuNode up to date. `stored` is its status as the API server has it.
pub async fn keep_written(plugin: Arc<Plugin>, stored: watch::Sender<GpuNodeStatus>) -> anyhow::Result<()> {
    let mut changes = plugin.state.subscribe();
    changes.wait_for(is_ready_to_write).await?;
    let api = Api::all(plugin.client.clone());
    let pacing = UsagePacing::new(&plugin.config.node_name, Instant::now());
    let mut writer = Writer { plugin, api, stored, next_read: Instant::now(), pacing };
    loop {
        changes.mark_unchanged();
        match timeout(API_TIMEOUT, writer.sync()).await.context("the API server did not answer").flatten() {
            Ok(next) => {
                if writer.stored.borrow().is_open() {
                    writer.plugin.update(|state| &mut state.has_served, true);
                }
                sleep(MIN_WRITE_INTERVAL).await;
                let _ = timeout_at(next, changes.changed()).await;
            }
            Err(error) => {
                warn!("writing the GpuNode: {error:#}");
                writer.next_read = Instant::now();
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

struct Writer {
    plugin: Arc<Plugin>,
    api: Api<GpuNode>,
    stored: watch::Sender<GpuNodeStatus>,
    next_read: Instant,
    pacing: UsagePacing,
}

impl Writer {
    /// Returns when it wants to be called again, if nothing changes before.
    async fn sync(&mut self) -> anyhow::Result<Instant> {
        let (now, config) = (Instant::now(), &self.plugin.config);
        if now >= self.next_read {
            let object = match self.api.get_opt(&config.node_name).await? {
                Some(object) => object,
                None => self.create().await?,
            };
            self.plugin.update(|state| &mut state.gpu_node_uid, object.metadata.uid);
            let mut status = object.status.unwrap_or_default();
            status.conditions.retain(|condition| condition.type_ != KEEPER_UP_TO_DATE);
            self.stored.send_replace(status);
            self.next_read = now + READ_INTERVAL;
            self.pacing.refresh(&self.api, now).await;
        }

        let stored = self.stored.borrow().clone();
        let missing = missing::find(&self.plugin.state.borrow(), &stored);
        self.plugin.update(|state| &mut state.missing_gpus, missing);
        let default_percent = config.default_compute_limit_percent;
        let mut wanted = status::build(&self.plugin.state.borrow(), default_percent, &stored, Timestamp::now());
        // The API server decides the order of a list that two managers write.
        wanted.conditions.sort_by_key(|new| stored.conditions.iter().position(|old| old.type_ == new.type_).ok_or(()));
        wanted.slow_usage = self.pacing.slow_interval().map(|interval| SlowUsage {
            interval_seconds: interval.as_secs(),
            namespace: self.plugin.client.default_namespace().into(),
            pod: config.pod_name.clone(),
            port: config.metrics_port,
        });
        if wanted == stored {
            return Ok(self.next_read);
        }
        if status::without_usage(wanted.clone()) == status::without_usage(stored.clone())
            && let Err(turn) = self.pacing.take_turn(now)
        {
            return Ok(turn.min(self.next_read));
        }
        if let Err(error) = self.apply(FIELD_MANAGER, json!(wanted)).await {
            // A rollback restores the older CRD first, and that refuses this release's fields. The node must still close.
            if stored.is_open() && !wanted.is_open() {
                let conditions = Vec::from_iter(condition::find(&wanted.conditions, READY).cloned());
                self.apply(CLOSING_FIELD_MANAGER, json!({"conditions": conditions})).await?;
                self.stored.send_replace(GpuNodeStatus { conditions, ..stored });
            }
            return Err(error.into());
        }
        self.stored.send_replace(wanted);
        Ok(self.next_read)
    }

    async fn apply(&self, manager: &str, status: Value) -> kube::Result<GpuNode> {
        let patch = json!({"apiVersion": GpuNode::api_version(&()), "kind": GpuNode::kind(&()), "status": status});
        let name = &self.plugin.config.node_name;
        self.api.patch_status(name, &PatchParams::apply(manager).force(), &Patch::Apply(patch)).await
    }

    /// The node owns it, so that it is deleted with the node.
    async fn create(&self) -> anyhow::Result<GpuNode> {
        let name = &self.plugin.config.node_name;
        let uid = self.plugin.state.borrow().node_uid.clone().context("the node has not been seen")?;
        let owner = OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: name.clone(),
            uid,
            ..Default::default()
        };
        let mut object = GpuNode::new(name, Default::default());
        object.metadata.owner_references = Some(vec![owner]);
        Ok(self.api.create(&Default::default(), &object).await?)
    }
}
