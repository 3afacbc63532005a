//! Asks the kubelet's pod-resources API which container has which devices.

use std::{path::Path, time::Duration};

use anyhow::Context;
use tonic::Code;

use crate::{
    checkpoint::Checkpoint,
    config::Config,
    proto::{
        connect,
        pod_resources::{ListPodResourcesRequest, PodResources, pod_resources_lister_client::PodResourcesListerClient},
    },
};

/// The kubelet allows 100 requests a second, to all of the node's callers together.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const RETRIES: u32 = 25;

/// What the kubelet knows of its pods' devices.
#[derive(Debug, Default)]
pub struct KubeletRecord {
    /// Every pod that it runs or is admitting, with or without devices.
    pub listed: Vec<PodResources>,
    pub checkpoint: Checkpoint,
}

pub async fn read(config: &Config) -> anyhow::Result<KubeletRecord> {
    let listed = list(&config.pod_resources_socket).await?;
    Ok(KubeletRecord { listed, checkpoint: Checkpoint::read(&config.device_plugin_dir) })
}

async fn list(socket: &Path) -> anyhow::Result<Vec<PodResources>> {
    let channel = connect(socket).await.with_context(|| format!("reaching {}", socket.display()))?;
    let mut client = PodResourcesListerClient::new(channel);
    let mut retries = 0..RETRIES;
    loop {
        match client.list(ListPodResourcesRequest {}).await {
            Err(status) if status.code() == Code::ResourceExhausted && retries.next().is_some() => {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
            answer => return Ok(answer.context("listing the kubelet's pod resources")?.into_inner().pod_resources),
        }
    }
}
