//! Listens on a socket in a GPU's client folder, which every process of a share container can reach.

use std::{fs, future::Future, path::Path, sync::Arc, time::Duration};

use tokio::{
    net::UnixStream,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tracing::warn;

use crate::state_dir;

/// Any more connections than this are closed at once.
const MAX_CONNECTIONS: usize = 256;
const INTERVAL: Duration = Duration::from_secs(1);

/// Has `handle` serve each connection, given its process's PID, for ever. The socket is made again if it is deleted.
pub async fn serve<F>(client_dir: &Path, file_name: &str, handle: impl Fn(u32, UnixStream) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let (path, connections) = (client_dir.join(file_name), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    loop {
        let listener = match fs::create_dir_all(client_dir).and_then(|()| state_dir::listen_async(&path, 0o666)) {
            Ok(listener) => listener,
            Err(error) => {
                warn!("listening at {}: {error}", path.display());
                sleep(10 * INTERVAL).await;
                continue;
            }
        };
        while path.exists() {
            let stream = match timeout(INTERVAL, listener.accept()).await {
                Ok(Ok((stream, _))) => stream,
                Ok(Err(_)) => {
                    sleep(INTERVAL).await;
                    continue;
                }
                Err(_) => continue,
            };
            let pid = stream.peer_cred().ok().and_then(|peer| u32::try_from(peer.pid()?).ok());
            if let Some((pid, permit)) = pid.zip(connections.clone().try_acquire_owned().ok()) {
                let served = handle(pid, stream);
                tokio::spawn(async move {
                    served.await;
                    drop(permit);
                });
            }
        }
    }
}
