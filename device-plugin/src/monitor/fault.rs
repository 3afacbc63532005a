//! Decides whether MPS has broken a GPU's clients, and which of them must end.

use std::{
    collections::BTreeSet,
    mem,
    time::{Duration, Instant},
};

use gpushare_api::node::MpsState;

use super::usage::{self, Tenancy};
use crate::{gpu::mps::Server, keeper::protocol::Report, process::Origin, state::ContainerKey};

/// The keeper tells of most faults at once. Asking the server finds those that its log does not show.
const ASK_GAP: Duration = Duration::from_secs(2);
/// How long a client may be unknown to the server before it counts as stranded rather than leaving.
const LEAVING_TIME: Duration = Duration::from_secs(1);
/// How long after starting CUDA a process may make its first context, which is when it shows to be outside MPS.
const EXPOSURE: Duration = Duration::from_secs(120);

/// What the control program said.
pub enum Answer {
    NotAsked,
    Server(Option<Server>),
    NoDaemon,
    /// Says nothing about the clients.
    Failed(String),
}

#[derive(Debug, Default, PartialEq)]
pub struct Finding {
    pub mps: MpsState,
    /// Why no new client could attach.
    pub down: Option<String>,
    /// What has just broken the clients.
    pub cause: Option<String>,
    /// The containers that had clients at this look or the last: a broken client may be gone already.
    pub affected: BTreeSet<ContainerKey>,
    /// The processes that must end.
    pub doomed: BTreeSet<u32>,
    /// The containers that must end although their clients may have left: a main process can outlive its worker.
    pub bereft: BTreeSet<Origin>,
    /// CUDA does not work through MPS, as opposed to our not knowing.
    pub broken: bool,
}

#[derive(Default)]
pub struct Detector {
    /// The keeper's count at the last look.
    incidents: Option<u64>,
    asked: Option<Instant>,
    /// The clients that the server did not know, and since when.
    suspects: Option<(BTreeSet<u32>, Instant)>,
    /// The server that has no predecessor's clients left. One that it does not know has left it of its own accord.
    settled: Option<u32>,
    clients: BTreeSet<ContainerKey>,
    origins: BTreeSet<Origin>,
    /// MPS has worked, so containers may have started.
    has_served: bool,
    /// The containers that had a process outside MPS at the last look.
    outside: BTreeSet<ContainerKey>,
    /// The others that were on the GPU when MPS was last broken, and when that was.
    exposed: Option<(BTreeSet<ContainerKey>, Instant)>,
}

impl Detector {
    pub fn has_suspects(&self) -> bool {
        self.suspects.is_some()
    }

    fn is_news(&self, report: &Report) -> bool {
        self.incidents.is_some_and(|known| known < report.incidents)
    }

    pub fn wants_answer(&self, keeper: &Result<Report, String>, now: Instant) -> bool {
        let routine = !self.clients.is_empty() && self.asked.is_none_or(|asked| now - asked >= ASK_GAP);
        routine || self.has_suspects() || !keeper.as_ref().is_ok_and(|report| report.up && !self.is_news(report))
    }

    pub fn assess(
        &mut self,
        tenancies: &[Tenancy],
        keeper: &Result<Report, String>,
        answer: Answer,
        now: Instant,
    ) -> Finding {
        let with_clients = tenancies.iter().filter(|tenancy| tenancy.clients().next().is_some());
        let before = mem::replace(&mut self.clients, with_clients.map(|tenancy| tenancy.holding.key()).collect());
        let mut finding = Finding { mps: MpsState::Active, affected: &before | &self.clients, ..Finding::default() };

        finding.cause = keeper.as_ref().ok().filter(|report| self.is_news(report)).and_then(|r| r.incident.clone());
        self.incidents = keeper.as_ref().ok().map(|report| report.incidents);
        finding.down = match keeper {
            Ok(Report { up: true, .. }) => None,
            Ok(Report { failure, .. }) => Some(failure.clone().unwrap_or_else(|| "the MPS daemon is starting".into())),
            Err(why) => Some(why.clone()),
        };

        finding.broken = matches!(answer, Answer::NoDaemon);
        if !matches!(answer, Answer::NotAsked) {
            self.asked = Some(now);
        }
        match answer {
            Answer::NotAsked => {}
            Answer::Failed(why) => finding.down = finding.down.or(Some(why)),
            Answer::Server(Some(Server { in_fault: true, clients, .. })) => {
                (finding.mps, finding.cause) = (MpsState::Fault, Some("a process caused a fatal GPU error".into()));
                finding.doomed = clients.into_iter().collect();
            }
            Answer::Server(Some(server)) if self.settled == Some(server.pid) => {}
            Answer::Server(server) => {
                let stranded = usage::stranded(tenancies, server.as_ref());
                self.settled = server.filter(|_| stranded.is_empty()).map(|server| server.pid);
                finding.doomed = self.confirm(stranded, now);
            }
            Answer::NoDaemon => {
                finding.down = finding.down.or(Some("the MPS daemon is not running".into()));
                let had_clients = !self.origins.is_empty();
                finding.cause = finding.cause.or(had_clients.then(|| "the MPS daemon ended".into()));
                finding.doomed = self.confirm(usage::stranded(tenancies, None), now);
            }
        }
        if finding.down.is_some() {
            finding.mps = MpsState::Down;
        }
        let sightings = tenancies.iter().flat_map(Tenancy::clients);
        let earlier = mem::replace(&mut self.origins, sightings.map(|sighting| sighting.origin.clone()).collect());
        if finding.cause.is_some() {
            finding.bereft = earlier;
        }
        let lost_clients = !finding.doomed.is_empty() || (finding.down.is_some() && self.has_suspects());
        finding.cause = finding.cause.or(lost_clients.then(|| "the MPS server ended".into()));
        finding.broken |= finding.cause.is_some();
        let fallen_out = self.fallen_out(tenancies, &finding, now);
        finding.bereft.extend(fallen_out);
        finding
    }

    /// A process that starts CUDA while the daemon is away runs outside MPS, silently and for life.
    fn fallen_out(&mut self, tenancies: &[Tenancy], finding: &Finding, now: Instant) -> Vec<Origin> {
        let keys = tenancies.iter().map(|tenancy| tenancy.holding.key());
        if finding.broken && self.has_served {
            self.exposed = Some((keys.filter(|key| !self.outside.contains(key)).collect(), now));
        }
        self.has_served |= finding.down.is_none();
        self.exposed.take_if(|(_, since)| now - *since > EXPOSURE);
        let strays: Vec<_> = tenancies.iter().filter_map(|t| Some((t.holding.key(), t.strays().next()?))).collect();
        self.outside = strays.iter().map(|(key, _)| key.clone()).collect();
        let Some((exposed, _)) = &mut self.exposed else { return Vec::new() };
        strays.into_iter().filter(|(key, _)| exposed.remove(key)).map(|(_, stray)| stray.origin.clone()).collect()
    }

    /// Those of `stranded` that have been so for longer than leaving takes.
    fn confirm(&mut self, stranded: BTreeSet<u32>, now: Instant) -> BTreeSet<u32> {
        let still = |(earlier, since): (BTreeSet<u32>, _)| (&earlier & &stranded, since);
        match self.suspects.take().map(still).filter(|(suspects, _)| !suspects.is_empty()) {
            Some((suspects, since)) if now - since >= LEAVING_TIME => return suspects,
            Some(pending) => self.suspects = Some(pending),
            None => self.suspects = (!stranded.is_empty()).then_some((stranded, now)),
        }
        BTreeSet::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixtures::holding, gpu::nvml::GpuProcess, monitor::usage::Sighting, process::Origin};

    /// One look at pod `a`, whose process 1 is `present` or not, at `second`.
    fn looks() -> impl FnMut(u64, bool, Result<u64, &str>, Answer) -> Finding {
        let (mut detector, start) = (Detector::default(), Instant::now());
        move |second, present, incidents, answer| {
            let origin = Origin { pod_uid: "a".into(), container_id: "c".into() };
            let client = Sighting { process: GpuProcess { pid: 1, used_mib: 600, through_mps: true }, origin };
            let (holdings, sightings) = ([holding("a", Some(4))], Vec::from_iter(present.then_some(client)));
            let report =
                |incidents| Report { up: true, incidents, incident: Some("logged".into()), ..Report::default() };
            let keeper = incidents.map(report).map_err(String::from);
            detector.assess(
                &usage::attribute(&holdings, &sightings, &[]),
                &keeper,
                answer,
                start + Duration::from_secs(second),
            )
        }
    }

    fn server(in_fault: bool, clients: &[u32]) -> Answer {
        Answer::Server(Some(Server { pid: 9, in_fault, clients: clients.into() }))
    }

    #[test]
    fn a_faulted_server_dooms_all_of_its_clients_at_once() {
        let finding = looks()(0, true, Ok(0), server(true, &[1, 2]));
        assert_eq!((finding.mps, finding.doomed), (MpsState::Fault, [1, 2].into()));
    }

    #[test]
    fn a_fault_whose_clients_left_by_themselves_is_still_told() {
        let mut look = looks();
        assert_eq!(look(0, true, Ok(3), server(false, &[1])).cause, None);
        let finding = look(1, false, Ok(4), server(false, &[]));
        assert_eq!((finding.cause.as_deref(), finding.affected.len(), finding.doomed.len()), (Some("logged"), 1, 0));
        assert_eq!(finding.bereft.first().unwrap().container_id, "c");
    }

    #[test]
    fn a_process_that_leaves_a_living_server_is_left_alone() {
        let mut look = looks();
        look(0, true, Ok(0), server(false, &[1]));
        for second in 1..5 {
            let finding = look(second, true, Ok(0), server(false, &[]));
            assert_eq!((finding.broken, finding.doomed.len(), finding.bereft.len()), (false, 0, 0));
        }
    }

    #[test]
    fn a_client_that_stays_unknown_is_doomed_and_one_that_leaves_is_not() {
        for (stays, doomed) in [(true, 1), (false, 0)] {
            let mut look = looks();
            assert_eq!(look(0, true, Ok(0), server(false, &[])).cause, None);
            let finding = look(1, stays, Ok(0), server(false, &[]));
            assert_eq!((finding.doomed.len(), finding.cause.is_some()), (doomed, stays));
        }
    }

    #[test]
    fn a_worker_that_left_when_the_keeper_died_takes_its_container_along() {
        let mut look = looks();
        look(0, true, Ok(0), server(false, &[1]));
        let finding = look(1, false, Err("no keeper"), Answer::NoDaemon);
        assert_eq!((finding.bereft.len(), finding.affected.len(), finding.cause.is_some()), (1, 1, true));
    }

    #[test]
    fn a_process_that_missed_the_daemon_is_ended_and_one_that_left_mps_itself_is_not() {
        let origin = Origin { pod_uid: "a".into(), container_id: "c".into() };
        let stray = [Sighting { process: GpuProcess { pid: 1, used_mib: 600, through_mps: false }, origin }];
        let (holdings, up) = ([holding("a", Some(4))], Ok(Report { up: true, ..Report::default() }));
        for (outside_from, ended) in [(0, 0), (1, 1), (30, 1), (200, 0)] {
            let (mut detector, start) = (Detector::default(), Instant::now());
            let look = |second| {
                let tenancies = usage::attribute(&holdings, &stray[..usize::from(second >= outside_from)], &[]);
                let answer = if second == 1 { Answer::NoDaemon } else { server(false, &[]) };
                detector.assess(&tenancies, &up, answer, start + Duration::from_secs(second)).bereft.len()
            };
            assert_eq!((0..300).map(look).sum::<usize>(), ended, "outside from {outside_from} s");
        }
    }

    #[test]
    fn silence_closes_the_gpu_and_ends_no_one() {
        let mut look = looks();
        for second in 0..5 {
            let finding = look(second, true, Err("no keeper"), Answer::Failed("slow".into()));
            assert_eq!((finding.mps, finding.broken, finding.doomed.len()), (MpsState::Down, false, 0));
        }
    }
}
