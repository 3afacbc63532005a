//! The socket on which a process asks, through the library of `cuda-hook/`, whether it may start CUDA.
//!
//! The process sends nothing: its connection gives its PID. It is sent `w` every second while it has to wait. Then it is
//! sent `g`, which means "go on"; or `l` and a line for its standard error, which mean "go on outside MPS". Without an
//! answer it asks again for a while. A pod keeps the library that it started with, so this can only gain answers.

use std::{fs, future::Future, io, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use tokio::{
    io::AsyncWriteExt,
    net::UnixStream,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tracing::warn;

use crate::state_dir;

/// In the GPU's client folder.
pub const FILE_NAME: &str = "start.sock";
/// Any more processes than this get no answer.
const MAX_WAITING: usize = 256;
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum StartAnswer {
    #[default]
    Go,
    /// With the reason, for the user.
    GoOutsideMps(String),
}

/// Answers in `client_dir` for ever. The socket is made again if it is deleted.
pub async fn serve<F>(client_dir: PathBuf, decide: impl Fn(u32) -> F)
where
    F: Future<Output = StartAnswer> + Send + 'static,
{
    let (path, waiting) = (client_dir.join(FILE_NAME), Arc::new(Semaphore::new(MAX_WAITING)));
    loop {
        let listener = match fs::create_dir_all(&client_dir).and_then(|()| state_dir::listen_async(&path, 0o666)) {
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
            if let Some((pid, permit)) = pid.zip(waiting.clone().try_acquire_owned().ok()) {
                let decision = decide(pid);
                tokio::spawn(async move {
                    // This fails if the process has exited.
                    let _ = answer(stream, decision).await;
                    drop(permit);
                });
            }
        }
    }
}

async fn answer(mut stream: UnixStream, decision: impl Future<Output = StartAnswer>) -> io::Result<()> {
    let mut decision = pin!(decision);
    loop {
        match timeout(INTERVAL, &mut decision).await {
            Err(_) => stream.write_all(b"w").await?,
            Ok(StartAnswer::Go) => return stream.write_all(b"g").await,
            Ok(StartAnswer::GoOutsideMps(why)) => {
                return stream.write_all(format!("lgpushare: {why}\n").as_bytes()).await;
            }
        }
    }
}
