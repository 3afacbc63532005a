//! The socket on which each CUDA process says when it has work on the GPU. That gives each container's busy time, and
//! tells a process that can burst whether its neighbours are idle.
//!
//! A burst must end within milliseconds, so this answers at once, and the monitor only collects the figures.

mod clients;
pub mod protocol;

use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        UnixStream,
        unix::{ReadHalf, WriteHalf},
    },
    sync::watch,
    time::{Instant, timeout},
};

pub use self::clients::{Increase, Report};
use self::{
    clients::{Clients, ConnectionId},
    protocol::{BURST, KEEP_LIMIT, MAX_LINE_BYTES, Message, POSITION},
};
use crate::{allocation::Owner, client_socket, process::ProcessTable};

/// In the GPU's client folder.
pub const FILE_NAME: &str = "activity.sock";
/// A permission to burst lasts a second.
const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);
/// A process sends fewer than ten lines a second. One that sends more than this is disconnected.
const MAX_LINES_PER_SECOND: u32 = 200;

/// A handle on one GPU's connected processes.
#[derive(Clone, Default)]
pub struct Activity(watch::Sender<Clients>);

impl Activity {
    /// Answers in `client_dir` for ever.
    pub async fn serve(self, client_dir: PathBuf, processes: Arc<dyn ProcessTable>) {
        let handle = |pid, stream| {
            let (activity, owner) = (self.clone(), processes.open(pid).ok().and_then(|process| process.owner()));
            async move {
                if let Some(owner) = owner {
                    activity.converse(pid, owner, stream).await;
                }
            }
        };
        client_socket::serve(&client_dir, FILE_NAME, handle).await;
    }

    /// Takes the processes that could have work on the GPU, and returns what has been reported since the last call.
    pub(crate) fn exchange(&self, on_gpu: BTreeMap<u32, Option<Owner>>) -> Report {
        let mut report = Report::default();
        self.0.send_if_modified(|clients| {
            report = clients.take_report();
            clients.set_processes(on_gpu)
        });
        report
    }

    pub(crate) async fn converse(self, pid: u32, owner: Owner, mut stream: UnixStream) {
        let mut id = None;
        self.0.send_modify(|clients| id = clients.connect(pid, owner));
        let Some(id) = id else { return };
        let (from, to) = stream.split();
        let answer = async {
            // The last lines of a process that has exited are still to be read.
            let _ = self.answer(id, to).await;
            std::future::pending().await
        };
        let _ = tokio::select! { ended = self.listen(id, from) => ended, never = answer => never };
        self.0.send_modify(|clients| clients.disconnect(id));
    }

    async fn listen(&self, id: ConnectionId, from: ReadHalf<'_>) -> io::Result<()> {
        let (mut from, mut line) = (BufReader::with_capacity(256, from), String::new());
        let (mut counted_since, mut lines) = (Instant::now(), 0);
        while lines < MAX_LINES_PER_SECOND {
            line.clear();
            (&mut from).take(MAX_LINE_BYTES).read_line(&mut line).await?;
            if !line.ends_with('\n') {
                break;
            }
            if let Some(message) = Message::parse(&line) {
                self.0.send_if_modified(|clients| clients.on_message(id, message));
            }
            lines += 1;
            if counted_since.elapsed() >= Duration::from_secs(1) {
                (counted_since, lines) = (Instant::now(), 0);
            }
        }
        Ok(())
    }

    async fn answer(&self, id: ConnectionId, mut to: WriteHalf<'_>) -> anyhow::Result<()> {
        let mut changes = self.0.subscribe();
        let position = changes.wait_for(|clients| clients.position(id).is_some()).await?.position(id);
        to.write_u8(POSITION + position.unwrap_or(0)).await?;
        loop {
            changes.wait_for(|clients| clients.may_burst(id)).await?;
            loop {
                to.write_u8(BURST).await?;
                if timeout(RENEWAL_INTERVAL, changes.wait_for(|clients| !clients.may_burst(id))).await.is_ok() {
                    break;
                }
            }
            to.write_u8(KEEP_LIMIT).await?;
        }
    }
}
