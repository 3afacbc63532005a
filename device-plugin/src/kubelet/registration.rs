//! Serves one resource on a socket and registers it with the kubelet, again whenever the kubelet restarts.

use std::{
    fs, io,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use gpushare_node::state_dir;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::UnixListenerStream;
use tracing::{info, warn};

use super::service::{OPTIONS, Service};
use crate::{
    allocation::device_list::Resource,
    proto::{
        connect,
        device_plugin::{
            RegisterRequest, device_plugin_server::DevicePluginServer, registration_client::RegistrationClient,
        },
    },
    state::State,
};

/// A pod that the kubelet admits between its restart and our registration fails permanently, so this is short.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The kubelet gives itself 10 seconds to dial back.
const DIAL_BACK_TIMEOUT: Duration = Duration::from_secs(12);

pub async fn keep_registered(service: Service) {
    let mut last_failure = None;
    loop {
        let failure = serve_once(&service).await.err().map(|error| format!("{error:#}"));
        if failure != last_failure
            && let Some(failure) = &failure
        {
            warn!(resource = service.name(), "{failure}");
        }
        last_failure = failure;
        sleep(POLL_INTERVAL).await;
    }
}

fn socket_prefix(resource: Resource) -> String {
    format!("gpushare-{resource:?}-").to_lowercase()
}

fn remove_sockets(dir: &Path, resource: Resource) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(&socket_prefix(resource)) {
            state_dir::remove_if_present(&entry.path())?;
        }
    }
    Ok(())
}

/// Returns when the kubelet has removed our socket, as it does when it starts, or has stopped reading the device list.
async fn serve_once(service: &Service) -> anyhow::Result<()> {
    let (plugin, resource) = (&service.plugin, service.resource);
    // The whole-GPU resource may have the same name as the other plugin's, and registering would take it over.
    let is_ours = |state: &State| state.other_plugin.is_none() || resource != Resource::Whole;
    plugin.state.subscribe().wait_for(is_ours).await?;
    let dir = &plugin.config.device_plugin_dir;
    let kubelet = connect(&dir.join("kubelet.sock")).await.context("waiting for the kubelet")?;

    remove_sockets(dir, resource)?;
    // With a unique name, the kubelet does not mistake the closing of this connection for that of the next.
    let socket_name = format!("{}{:x}.sock", socket_prefix(resource), SystemTime::UNIX_EPOCH.elapsed()?.as_millis());
    let socket = dir.join(&socket_name);
    let incoming = UnixListenerStream::new(state_dir::listen_async(&socket, 0o600)?);
    let server =
        tonic::transport::Server::builder().serve_with_incoming(DevicePluginServer::new(service.clone()), incoming);

    let registered = async {
        let request = RegisterRequest {
            version: "v1beta1".into(),
            endpoint: socket_name,
            resource_name: service.name().into(),
            options: Some(OPTIONS),
        };
        RegistrationClient::new(kubelet).register(request).await.context("registering with the kubelet")?;
        info!(resource = service.name(), "registered with the kubelet");
        let mut deadline = Instant::now() + DIAL_BACK_TIMEOUT;
        while socket.exists() {
            if plugin.state.borrow().open_streams[resource as usize] > 0 {
                deadline = Instant::now();
            } else if Instant::now() > deadline {
                break;
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    };
    tokio::select! {
        result = server => result.context("serving the kubelet"),
        result = registered => result,
    }
}
