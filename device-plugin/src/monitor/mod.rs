//! One task for each GPU, so that one card's trouble never delays another. Twice a second it gathers what NVML, the
//! keeper and MPS say, lets [`usage`], [`fault`] and [`health`] decide, and acts.

mod enforce;
mod fault;
mod gate;
mod health;
mod recover;
mod usage;

use std::{
    collections::BTreeSet,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use gpushare_api::{
    condition::Verdict,
    node::{Health, Mode, MpsState},
    pod,
};
use nvml_wrapper::{Nvml, error::NvmlError};
use tokio::{
    sync::mpsc,
    task::{JoinSet, block_in_place},
    time::timeout,
};
use tracing::warn;

pub use self::gate::Gates;
use self::{
    enforce::Enforcer,
    fault::Detector,
    gate::{Knock, Outlook},
    health::Vitals,
    usage::{Sighting, Tenancy},
};
use crate::{
    driver::Driver,
    gpu::{
        Card,
        mps::{CROWDED, Control},
        nvml::{self, Reading},
        probe,
    },
    keeper::protocol::{self, Report, Request},
    process::Process,
    report::events::Events,
    state::{GpuState, Holding, Plugin},
};

const LOOK_GAP: Duration = Duration::from_millis(500);
/// While a GPU is on its way to health, pods are waiting for it.
const RECOVERY_GAP: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Monitor {
    plugin: Arc<Plugin>,
    nvml: Arc<Nvml>,
    control: Control,
    events: Events,
    gpu: GpuState,
    vitals: Vitals,
    enforcer: Enforcer,
    detector: Detector,
    /// The current fault has had its events.
    fault_told: bool,
    /// The health check, while one runs.
    check: JoinSet<anyhow::Result<()>>,
    /// The reading under way. If it hangs, no other is started behind it.
    reading: JoinSet<Result<Reading, NvmlError>>,
}

impl Monitor {
    pub fn new(plugin: Arc<Plugin>, nvml: Arc<Nvml>, driver: Driver, card: Card) -> Self {
        let gpu = GpuState { card, ..GpuState::default() };
        plugin.update(|state| state.gpus.entry(gpu.card.index).or_default(), gpu.clone());
        Self {
            control: Control { driver, daemon_dir: plugin.config.layout.daemon_dir(&gpu.card.uuid) },
            events: Events::new(plugin.clone()),
            vitals: Vitals::new(Instant::now()),
            enforcer: Enforcer::default(),
            detector: Detector::default(),
            fault_told: false,
            check: JoinSet::new(),
            reading: JoinSet::new(),
            gpu,
            plugin,
            nvml,
        }
    }

    pub async fn run(mut self, mut knocks: mpsc::UnboundedReceiver<Knock>) {
        let (report_xid, mut xids) = mpsc::unbounded_channel();
        let (nvml, uuid) = (self.nvml.clone(), self.gpu.card.uuid.clone());
        thread::spawn(move || nvml::follow_xids(&nvml, &uuid, |xid| report_xid.send(xid).unwrap_or(())));

        let mut waiting: Vec<Knock> = Vec::new();
        loop {
            while let Ok(xid) = xids.try_recv() {
                warn!(gpu = self.gpu.card.uuid, xid, "the driver reported an error");
                self.vitals.xid(xid, Instant::now());
            }
            let going_whole = waiting.iter().any(|(mode, _)| *mode == Mode::Whole);
            if let Some(mut outlook) = self.look(!waiting.is_empty(), going_whole).await {
                self.publish();
                if self.vitals.health != Health::Healthy {
                    outlook.trouble = self.vitals.message.clone().or(Some("it has not been checked yet".into()));
                }
                for (_, reply) in waiting.drain(..) {
                    // A container that has given up needs no answer.
                    let _ = reply.send(outlook.clone());
                }
            }
            let recovering = matches!(self.vitals.health, Health::Starting | Health::Faulted);
            let gap = if recovering { RECOVERY_GAP } else { LOOK_GAP };
            let _ = timeout(gap, knocks.recv_many(&mut waiting, 64)).await;
        }
    }

    /// `None` if the look told nothing. A `fresh` one, for a waiting container, asks the MPS server however recently it
    /// was asked.
    async fn look(&mut self, fresh: bool, going_whole: bool) -> Option<Outlook> {
        let (holdings, rival) = {
            let state = self.plugin.state.borrow();
            (state.holdings_on(&self.gpu.card.uuid).cloned().collect::<Vec<Holding>>(), state.rival.is_some())
        };
        if rival && holdings.is_empty() {
            self.gpu.checked = true;
            return Some(Outlook::default());
        }
        let reading = match self.read().await {
            Ok(reading) => reading?,
            Err(why) => {
                self.vitals.unusable(why, Instant::now());
                self.check = JoinSet::new();
                return Some(Outlook::default());
            }
        };
        // A restart would end any client that still works.
        let restart =
            !reading.processes.iter().any(|process| process.through_mps) && self.vitals.wants_restart(Instant::now());
        let keeper = self.ask_keeper(Request { restart, ..Request::default() }).await;
        let report = keeper.clone().unwrap_or_default();
        let sightings = self.enforcer.living(&reading, &report.draining);
        let draining = keeper.as_ref().ok().map(|report| &report.draining[..]);
        let legacies = self.enforcer.legacies(&reading, &sightings, draining, Instant::now());
        let tenancies = usage::attribute(&holdings, &sightings, &legacies);

        (self.gpu.used_mib, self.gpu.utilization_percent) = (reading.used_mib, reading.utilization_percent);
        self.gpu.usage = usage::tally(&tenancies, &self.gpu.usage);
        self.gpu.protection = Some(protection(&keeper, self.plugin.config.hold_seconds));
        self.enforce(&tenancies, &report.held).await;

        if going_whole || holdings.iter().any(|holding| holding.mode() == Mode::Whole) {
            self.stand_aside(going_whole).await;
        } else {
            self.vitals.shareable(Instant::now());
            let may_check = self.recover(&tenancies, &keeper, fresh).await;
            self.run_check(&tenancies, may_check);
        }
        Some(Outlook {
            trouble: None,
            leaving: if fresh { self.leaving(&reading, &sightings, &report) } else { BTreeSet::new() },
            promises_hold: usage::promises_hold(&tenancies, reading.free_mib),
        })
    }

    async fn read(&mut self) -> Result<Option<Reading>, String> {
        if self.gpu.card.unfit.is_some()
            && let Ok(card) = block_in_place(|| nvml::card(&self.nvml, self.gpu.card.index))
        {
            self.gpu.card = card;
        }
        if let Some(why) = &self.gpu.card.unfit {
            return Err(why.clone());
        }
        if self.reading.is_empty() {
            let (nvml, uuid) = (self.nvml.clone(), self.gpu.card.uuid.clone());
            self.reading.spawn_blocking(move || nvml::read(&nvml, &uuid));
        }
        match timeout(PATIENCE, self.reading.join_next()).await {
            Ok(Some(Ok(Ok(reading)))) => Ok(Some(reading)),
            Ok(Some(Ok(Err(NvmlError::InsufficientSize(_))))) => Ok(None),
            Ok(Some(Ok(Err(error)))) => Err(format!("NVML cannot read it: {error}")),
            _ => Err("NVML does not answer".into()),
        }
    }

    async fn ask_keeper(&self, request: Request) -> Result<Report, String> {
        let request =
            Request { gpu: self.gpu.card.uuid.clone(), hold_seconds: self.plugin.config.hold_seconds, ..request };
        let answer = timeout(PATIENCE, protocol::ask(&self.plugin.config.layout.keeper_socket(), &request)).await;
        answer
            .context("no answer")
            .flatten()
            .map_err(|error| format!("the node's keeper pod is not running ({error:#})"))
    }

    /// A GPU that is held whole is its holder's alone: no server and no health check run on it.
    async fn stand_aside(&mut self, starting: bool) {
        (self.check, self.detector, self.gpu.checked) = (JoinSet::new(), Detector::default(), true);
        self.vitals.held_whole(Instant::now());
        if starting && let Err(error) = self.control.stop_server().await {
            warn!(gpu = self.gpu.card.uuid, "stopping the idle MPS server: {error:#}");
        }
    }

    fn run_check(&mut self, tenancies: &[Tenancy], may_check: bool) {
        let now = Instant::now();
        if !may_check {
            // As a client, it would hold up the server's recovery.
            self.check = JoinSet::new();
        } else if let Some(outcome) = self.check.try_join_next() {
            let outcome = outcome.context("the check was cut short").flatten();
            self.vitals.checked(outcome.map_err(|error| format!("{error:#}")), now);
            self.gpu.checked = true;
        } else if self.check.is_empty() && self.vitals.wants_check(tenancies.is_empty(), now) {
            // The check could take the last context from a pod, and so many clients' kernels are proof enough.
            if tenancies.iter().flat_map(Tenancy::clients).count() >= CROWDED as usize {
                self.vitals.checked(Ok(()), now);
                self.gpu.checked = true;
            } else {
                let (driver, dir) =
                    (self.control.driver.clone(), self.plugin.config.layout.client_dir(&self.gpu.card.uuid));
                self.check.spawn(async move { probe::run(&driver, &dir).await });
            }
        }
    }

    /// The processes whose memory is about to be free: those being ended, the dead whose descriptors the keeper holds,
    /// and those of pods that were deleted by force.
    fn leaving(&self, reading: &Reading, sightings: &[Sighting], keeper: &Report) -> BTreeSet<u32> {
        let pods = self.plugin.pods.state();
        let exists = |uid: &String| pods.iter().any(|p| p.metadata.uid.as_ref() == Some(uid) && !pod::has_ended(p));
        let deleted = sightings.iter().filter(|sighting| !exists(&sighting.origin.pod_uid)).map(|s| s.process.pid);
        let listed = reading.processes.iter().map(|process| process.pid);
        listed.filter(|pid| has_died(*pid, keeper) || self.enforcer.is_ending(*pid)).chain(deleted).collect()
    }

    fn publish(&mut self) {
        let before = self.gpu.health;
        (self.gpu.health, self.gpu.proven) = (self.vitals.health, self.vitals.proven);
        self.gpu.message.clone_from(&self.vitals.message);
        match self.gpu.health {
            Health::Failed => (self.gpu.checked, self.gpu.broken, self.gpu.mps) = (true, true, MpsState::Down),
            Health::Healthy => self.gpu.broken = false,
            Health::Starting | Health::Faulted => {}
        }
        if before != self.gpu.health {
            self.announce_health(before);
        }
        self.plugin.update(|state| state.gpus.entry(self.gpu.card.index).or_default(), self.gpu.clone());
    }
}

/// The keeper learns of a death a moment after it happens.
fn has_died(pid: u32, keeper: &Report) -> bool {
    let lives = || Process::open(pid).is_ok_and(|process| !process.has_exited());
    keeper.draining.contains(&pid) || (keeper.held.contains(&pid) && !lives())
}

fn protection(keeper: &Result<Report, String>, hold_seconds: u64) -> Verdict {
    match keeper {
        _ if hold_seconds == 0 => Verdict::no("TurnedOff", "The chart's keeper.holdSeconds is 0."),
        Err(why) => Verdict::no("NoKeeper", why),
        Ok(Report { unprotected: Some(why), .. }) => Verdict::no("CannotCopyDescriptors", why),
        Ok(_) => Verdict::yes("Holding", format!("A dead client's GPU descriptors are held for {hold_seconds} s.")),
    }
}
