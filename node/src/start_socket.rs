//! The socket on which a process asks, through the library of `cuda-hook/`, whether it may start CUDA.
//!
//! The process sends nothing: its connection gives its PID. It is sent `w` every second while it has to wait. Then it is
//! sent `g`, which means "go on"; or `l` and a line for its standard error, which mean "go on outside MPS". Without an
//! answer it asks again for a while. A pod keeps the library that it started with, so this can only gain answers.

use std::{future::Future, io, path::PathBuf, pin::pin, time::Duration};

use tokio::{io::AsyncWriteExt, net::UnixStream, time::timeout};

use crate::client_socket;

/// In the GPU's client folder.
pub const FILE_NAME: &str = "start.sock";
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum StartAnswer {
    #[default]
    Go,
    /// With the reason, for the user.
    GoOutsideMps(String),
}

/// Answers in `client_dir` for ever.
pub async fn serve<F>(client_dir: PathBuf, decide: impl Fn(u32) -> F)
where
    F: Future<Output = StartAnswer> + Send + 'static,
{
    let handle = |pid, stream| {
        let decision = decide(pid);
        // This fails if the process has exited.
        async move { answer(stream, decision).await.unwrap_or(()) }
    };
    client_socket::serve(&client_dir, FILE_NAME, handle).await;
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
