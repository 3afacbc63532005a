//! Sends a monitor's requests to the keeper's socket.

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use async_trait::async_trait;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::protocol::{DaemonRequest, DaemonStatus};
use crate::running_time::timeout;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[async_trait]
pub trait KeeperClient: Send + Sync {
    async fn send(&self, request: &DaemonRequest) -> anyhow::Result<DaemonStatus>;
}

/// The real keeper, at this path.
pub struct KeeperSocket(pub PathBuf);

#[async_trait]
impl KeeperClient for KeeperSocket {
    async fn send(&self, request: &DaemonRequest) -> anyhow::Result<DaemonStatus> {
        let exchange = async {
            let mut stream = UnixStream::connect(&self.0).await?;
            stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
            let mut response = Vec::new();
            stream.read_to_end(&mut response).await?;
            Ok(serde_json::from_slice(&response)?)
        };
        timeout(REQUEST_TIMEOUT, exchange).await.context("no answer")?
    }
}
