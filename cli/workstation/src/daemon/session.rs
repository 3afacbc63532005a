//! Serves one connection: a run from its booking to its end, or a view.

use std::{sync::Arc, time::Duration};

use gpushare_api::gpu::{Health, Mode};
use gpushare_node::gpu::GpuInfo;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::{UnixStream, unix::OwnedReadHalf},
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::timeout,
};

use super::{
    Daemon,
    booking::{self, Card, NoGpu},
    environment::{self, Folders},
    frontend,
    gpus::Gpus,
    report,
    runs::{Run, Runs, Stage},
};
use crate::protocol::{self, FromDaemon, Holding, Join, ToDaemon};

/// Longer than the health check may take.
const START_TIMEOUT: Duration = Duration::from_secs(40);
/// For the poll that finds out whether a fault ended a command.
const EXPLAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// Between two looks at the memory of other programs, whose exit wakes no one.
const WAIT_INTERVAL: Duration = Duration::from_secs(1);
const LOG_LINES: usize = 5;

type Inbox = Lines<BufReader<OwnedReadHalf>>;

async fn receive(inbox: &mut Inbox) -> Option<ToDaemon> {
    serde_json::from_str(&inbox.next_line().await.ok()??).ok()
}

pub async fn serve(daemon: Arc<Daemon>, stream: UnixStream) {
    let id = stream.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or_default().cast_unsigned();
    let (reader, mut writer) = stream.into_split();
    let (outbox, mut outgoing) = unbounded_channel();
    let write = async {
        while let Some(message) = outgoing.recv().await {
            // If the client has gone, the reader finds that out.
            let _ = writer.write_all(protocol::line(&message).as_bytes()).await;
        }
    };
    let read = async {
        let (outbox, mut inbox) = (outbox, BufReader::new(reader).lines());
        let outcome = match (receive(&mut inbox).await, &daemon.gpus) {
            (_, Err(why)) => Err(why.clone()),
            (Some(ToDaemon::Join(join)), Ok(gpus)) => {
                Session { daemon: &daemon, gpus, id }.serve_run(join, &mut inbox, outbox.clone()).await
            }
            (Some(ToDaemon::Show { check }), Ok(gpus)) => {
                Session { daemon: &daemon, gpus, id }.serve_view(check, &mut inbox, &outbox).await;
                Ok(())
            }
            _ => Err("gpushare's daemon is of another release: try again once your other runs have ended".into()),
        };
        daemon.runs.send_modify(|runs| runs.all.retain(|run| run.id != id));
        if let Err(why) = outcome {
            let _ = outbox.send(FromDaemon::Refused(why));
        }
    };
    tokio::join!(read, write);
}

struct Session<'a> {
    daemon: &'a Daemon,
    gpus: &'a Gpus,
    /// The client's PID.
    id: u32,
}

fn add_holders(cards: &mut [Card], runs: &Runs) {
    for Card { info, holders, .. } in cards {
        *holders = runs.booked_on(&info.uuid).map(|run| frontend::holder(runs, info, run)).collect();
    }
}

impl Session<'_> {
    fn edit(&self, change: impl FnOnce(&mut Run)) {
        self.daemon.runs.send_modify(|runs| _ = runs.get_mut(self.id).map(change));
    }

    /// The log has MPS's own words, and is deleted when the last run leaves.
    fn end_of_log(&self) -> String {
        let log = std::fs::read(self.daemon.folder.log()).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines = Vec::from_iter(log.lines());
        format!(" The daemon's log ends: {}", lines[lines.len().saturating_sub(LOG_LINES)..].join("; "))
    }

    async fn serve_view(&self, check: bool, inbox: &mut Inbox, outbox: &UnboundedSender<FromDaemon>) {
        let runs = &self.daemon.runs;
        if check {
            let usable = self.gpus.cards(runs).into_iter().filter(|card| card.problem.is_none());
            usable.for_each(|card| drop(self.gpus.start(&card.info, runs)));
            let is_checked = |runs: &Runs| runs.statuses.values().all(|status| status.health != Health::Starting);
            let _ = timeout(START_TIMEOUT, runs.subscribe().wait_for(is_checked)).await;
        }
        loop {
            let mut cards = self.gpus.cards(runs);
            let snapshot = {
                let runs = runs.borrow();
                add_holders(&mut cards, &runs);
                report::snapshot(&self.gpus.driver_version, &cards, &runs)
            };
            if outbox.send(FromDaemon::Snapshot(snapshot)).is_err() || receive(inbox).await.is_none() {
                return;
            }
        }
    }

    async fn serve_run(
        &self,
        join: Join,
        inbox: &mut Inbox,
        outbox: UnboundedSender<FromDaemon>,
    ) -> Result<(), String> {
        let (stage, holding) = (Stage::Waiting(String::new()), Holding::default());
        let run = Run { id: self.id, join: join.clone(), stage, holding, compute_limit: None, outbox };
        self.daemon.runs.send_modify(|runs| runs.all.push(run));
        let gpu = tokio::select! {
            started = self.start(&join) => started?,
            // A supervisor sends nothing before its start, so it has gone.
            _ = receive(inbox) => return Ok(()),
        };
        while let Some(message) = receive(inbox).await {
            match message {
                ToDaemon::Holding(holding) => self.edit(|run| run.holding = holding),
                ToDaemon::Exited { failed, is_over } => {
                    if failed {
                        let _ = self.gpus.start(&gpu, &self.daemon.runs).wait(Mode::Shared, EXPLAIN_TIMEOUT).await;
                    }
                    self.edit(|run| {
                        if is_over {
                            run.stage = Stage::Over(gpu.uuid.clone());
                        }
                        run.send(FromDaemon::Noted);
                    });
                }
                ToDaemon::Join(_) | ToDaemon::Show { .. } => {}
            }
        }
        Ok(())
    }

    async fn start(&self, join: &Join) -> Result<GpuInfo, String> {
        let (gpu, runs) = (self.book(join).await?, &self.daemon.runs);
        let gate = self.gpus.start(&gpu, runs);
        // The gate asks MPS itself, which takes longer than all the rest of a start.
        let is_plain = {
            let runs = runs.borrow();
            runs.statuses.get(&gpu.uuid).is_some_and(|status| status.health == Health::Healthy && !status.is_releasing)
                && runs.on(&gpu.uuid).all(|run| !run.holds_dead_memory())
        };
        if !is_plain {
            let waited = gate.wait(Mode::Shared, START_TIMEOUT).await;
            waited.map_err(|why| format!("GPU {} is not ready: {why}.{}", gpu.index, self.end_of_log()))?;
        }
        let (pipe_dir, client_dir) = (self.gpus.pipe_dir(&gpu), self.gpus.state_dir.client_dir(&gpu.uuid));
        let folders = Folders { state: &self.daemon.folder.path, pipe_dir: &pipe_dir, client_dir: &client_dir };
        let gib = {
            let runs = runs.borrow();
            runs.all.iter().find(|run| run.id == self.id).map_or(1, |run| frontend::limit_gib(&runs, &gpu, run))
        };
        let (percent, remark) = environment::compute_limit(&join.settings, &gpu);
        self.edit(|run| {
            run.compute_limit = Some(percent);
            remark.into_iter().for_each(|remark| run.send(FromDaemon::Say(remark)));
            run.send(FromDaemon::Start(environment::build(&join.settings, &gpu, gib, &folders)));
        });
        Ok(gpu)
    }

    /// Books the run's memory on a GPU. With `--wait` it waits for room, behind the runs that waited earlier.
    async fn book(&self, Join { settings, .. }: &Join) -> Result<GpuInfo, String> {
        let mut changes = self.daemon.runs.subscribe();
        loop {
            let (mut cards, mut outcome) = (self.gpus.cards(&self.daemon.runs), None);
            self.daemon.runs.send_if_modified(|runs| {
                add_holders(&mut cards, runs);
                let earlier = runs.all.iter().take_while(|run| run.id != self.id).filter(|_| settings.wait);
                let awaited = |gpu: &GpuInfo| earlier.clone().any(|run| run.waits_for(gpu));
                let choice = booking::choose(&cards, settings.gpu.as_deref(), settings.gib(), awaited);
                let Some(run) = runs.get_mut(self.id) else { return false };
                match choice {
                    Ok(Card { info, .. }) => {
                        run.stage = Stage::Booked(info.uuid.clone());
                        outcome = Some(Ok(info.clone()));
                    }
                    Err(NoGpu::NotNow(why)) if settings.wait => {
                        if run.stage == Stage::Waiting(String::new()) {
                            run.send(FromDaemon::Say(format!("waiting: {why}")));
                        }
                        run.stage = Stage::Waiting(why);
                    }
                    Err(NoGpu::NotNow(why)) => outcome = Some(Err(format!("{why}. Ask for less, or add --wait"))),
                    Err(NoGpu::Never(why)) => outcome = Some(Err(why)),
                }
                outcome.is_some()
            });
            if let Some(outcome) = outcome {
                return outcome;
            }
            let _ = timeout(WAIT_INTERVAL, changes.changed()).await;
        }
    }
}
