//! Decides which workloads get an MPS daemon of their own, in order to find the one that keeps faulting the GPU.
//! Nothing here does I/O.
//!
//! A fault reaches only the clients of one MPS server, and MPS's log often names an innocent one. So the cause is shown
//! by experiment:
//!
//! | Input | Result |
//! |---|---|
//! | A second fault of the shared daemon | Each workload that was there for both is a suspect, and gets a daemon. |
//! | A fault of a daemon with one suspect | That one is the cause and stays. The others go back to the shared daemon. |
//! | The same, while replicas of the cause are suspects | They go back only after a minute without a fault of theirs. |
//! | A fault of a daemon with several | They are divided again, and the others go back. |
//! | A fault of every daemon in use at once | It proves nothing. |
//! | No fault for long enough, or a hardware error | Every suspect goes back. |
//! | A new workload with the template of a suspect or a cause | It gets a daemon too. |
//!
//! Suspects, or the replacements of a cause, share a daemon only when the GPU lacks the memory for a server each.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::state_dir::{DaemonId, SHARED_DAEMON};

/// Two faults that are further apart than this are not taken to have one cause.
const REPEAT_WINDOW: Duration = Duration::from_secs(30 * 60);
/// Suspects stay apart for three times the gap between the faults, and at least this long.
const MIN_SEARCH: Duration = Duration::from_secs(5 * 60);
/// The same for the replicas of a cause. If the fault is in their program, each would break the others twice more.
const MIN_REPLICA_SEARCH: Duration = Duration::from_secs(60);
/// The search ends when no suspect, nor a replacement of one, has been on the GPU for this long.
const ABSENCE_LIMIT: Duration = Duration::from_secs(60);
/// The time in which the same error would show on other daemons, or as a hardware Xid.
const SETTLE_TIME: Duration = Duration::from_secs(1);
/// A cause's template is remembered for this long after its last quarantined workload has left.
const TEMPLATE_MEMORY: Duration = Duration::from_secs(24 * 3600);

/// A workload with a share of the GPU.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub id: String,
    pub template: String,
    /// The front end knows its template as a cause.
    pub quarantined: bool,
    /// It can be given another daemon: neither it nor the keeper is of release 0.1.
    pub movable: bool,
}

#[derive(Default)]
pub struct Observation {
    pub workloads: Vec<Workload>,
    /// The daemons that have just had a fatal GPU error.
    pub faulted: BTreeSet<DaemonId>,
    /// The daemons that have clients.
    pub in_use: BTreeSet<DaemonId>,
    /// For how many more MPS servers the GPU has memory outside every share.
    pub spare_servers: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// Faults have repeated beside these workloads. `separated`: at least one of them has been given a daemon.
    Suspects {
        workloads: Vec<String>,
        separated: bool,
    },
    Cause {
        workload: String,
    },
    /// The workload is new, and has the template of a cause.
    Replacement {
        workload: String,
    },
}

/// The workloads of one extra daemon, with their templates. None joins suspects later, so a fault there is theirs.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Group {
    members: BTreeMap<String, String>,
    is_cause: bool,
}

/// What is kept across a restart of the monitor. It is stored as JSON, so it can only gain fields.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QuarantineRecord {
    last_daemon: DaemonId,
    groups: BTreeMap<DaemonId, Group>,
    suspect_templates: BTreeSet<String>,
    cause_templates: BTreeSet<String>,
    /// The workloads that are not new. A cause's fellow replicas are among them, and so are not taken for replacements.
    known: BTreeSet<String>,
}

impl QuarantineRecord {
    pub fn has_findings(&self) -> bool {
        !(self.groups.is_empty() && self.suspect_templates.is_empty() && self.cause_templates.is_empty())
    }
}

pub struct Quarantine {
    record: QuarantineRecord,
    /// The latest fault of the shared daemon, and the templates that were on it.
    last_fault: Option<(Instant, BTreeSet<String>)>,
    /// While there are suspects: the latest fault, and how long after it they go back.
    search: (Instant, Duration),
    /// The time between the two faults that began the search.
    fault_gap: Duration,
    /// The extra daemons that have faulted since this time, and are not judged yet.
    unjudged: Option<(Instant, BTreeSet<DaemonId>)>,
    suspect_last_seen: Instant,
    template_last_seen: BTreeMap<String, Instant>,
}

impl Quarantine {
    pub fn new(record: QuarantineRecord, now: Instant) -> Self {
        Self {
            record,
            last_fault: None,
            search: (now, MIN_SEARCH),
            fault_gap: Duration::ZERO,
            unjudged: None,
            suspect_last_seen: now,
            template_last_seen: BTreeMap::new(),
        }
    }

    pub fn record(&self) -> &QuarantineRecord {
        &self.record
    }

    /// Faults have repeated, and their cause is not known yet.
    pub fn is_searching(&self) -> bool {
        !self.record.suspect_templates.is_empty()
    }

    pub fn daemons(&self) -> BTreeSet<DaemonId> {
        self.record.groups.keys().copied().collect()
    }

    pub fn daemon_of(&self, workload: &str) -> DaemonId {
        let group = self.record.groups.iter().find(|(_, group)| group.members.contains_key(workload));
        group.map_or(SHARED_DAEMON, |(daemon, _)| *daemon)
    }

    pub fn is_cause(&self, workload: &str) -> bool {
        self.record.groups.get(&self.daemon_of(workload)).is_some_and(|group| group.is_cause)
    }

    pub fn cause_templates(&self) -> &BTreeSet<String> {
        &self.record.cause_templates
    }

    /// Forgets the faults so far, as when they may have been the hardware's.
    pub fn end_search(&mut self) {
        (self.last_fault, self.unjudged) = (None, None);
        self.clear_suspects();
    }

    pub fn update(&mut self, seen: &Observation, now: Instant) -> Vec<Finding> {
        let mut findings = self.admit_new(seen);
        if seen.faulted.contains(&SHARED_DAEMON) {
            findings.extend(self.on_shared_fault(seen, now));
        }
        for daemon in seen.faulted.iter().filter(|daemon| self.record.groups.contains_key(daemon)) {
            self.unjudged.get_or_insert((now, BTreeSet::new())).1.insert(*daemon);
        }
        if let Some((_, faulted)) = self.unjudged.take_if(|(since, _)| now - *since >= SETTLE_TIME) {
            findings.extend(self.judge(&faulted, seen, now));
        }
        if self.unjudged.is_none() {
            self.forget(seen, now);
        }
        findings
    }

    fn admit_new(&mut self, seen: &Observation) -> Vec<Finding> {
        let known = mem::replace(&mut self.record.known, seen.workloads.iter().map(|w| w.id.clone()).collect());
        let mut findings = Vec::new();
        for new in seen.workloads.iter().filter(|workload| workload.movable && !known.contains(&workload.id)) {
            let is_cause = new.quarantined || self.record.cause_templates.contains(&new.template);
            if self.daemon_of(&new.id) == SHARED_DAEMON
                && (is_cause || self.record.suspect_templates.contains(&new.template))
            {
                let is_full = self.record.groups.len() >= seen.spare_servers;
                let is_alike =
                    |group: &&mut Group| group.is_cause && group.members.values().all(|t| *t == new.template);
                let members = [(new.id.clone(), new.template.clone())];
                match self.record.groups.values_mut().find(is_alike).filter(|_| is_cause && is_full) {
                    Some(group) => group.members.extend(members),
                    None => self.add_group(Group { members: members.into(), is_cause }),
                }
                findings.extend(is_cause.then(|| Finding::Replacement { workload: new.id.clone() }));
            }
        }
        findings
    }

    fn on_shared_fault(&mut self, seen: &Observation, now: Instant) -> Option<Finding> {
        // The suspects are safer where they are, also if the cause is a workload that is new each time.
        self.search.0 = now;
        let present: Vec<_> = seen.workloads.iter().filter(|w| self.daemon_of(&w.id) == SHARED_DAEMON).collect();
        let templates = present.iter().map(|workload| workload.template.clone()).collect();
        let (before, earlier) =
            self.last_fault.replace((now, templates)).filter(|(at, _)| now - *at <= REPEAT_WINDOW)?;
        let suspects: Vec<_> = present.into_iter().filter(|workload| earlier.contains(&workload.template)).collect();
        if suspects.is_empty() {
            return None;
        }
        self.fault_gap = now - before;
        self.search.1 = MIN_SEARCH.max(3 * self.fault_gap);
        self.record.suspect_templates.extend(suspects.iter().map(|workload| workload.template.clone()));
        let movable: Vec<_> =
            suspects.iter().filter(|w| w.movable).map(|w| (w.id.clone(), w.template.clone())).collect();
        let separated = !movable.is_empty();
        self.divide(movable, seen.spare_servers);
        Some(Finding::Suspects { workloads: suspects.iter().map(|workload| workload.id.clone()).collect(), separated })
    }

    fn judge(&mut self, faulted: &BTreeSet<DaemonId>, seen: &Observation, now: Instant) -> Vec<Finding> {
        let of_suspects = |daemon: &DaemonId| self.record.groups.get(daemon).is_some_and(|group| !group.is_cause);
        let accused: Vec<_> = faulted.iter().copied().filter(of_suspects).collect();
        if accused.is_empty() {
            return Vec::new();
        }
        self.search.0 = now;
        let shared_too = self.last_fault.as_ref().is_some_and(|(at, _)| now - *at <= 2 * SETTLE_TIME);
        if (faulted.len() > 1 || shared_too) && seen.in_use.is_subset(faulted) {
            return Vec::new();
        }
        let (mut findings, mut still_suspect) = (Vec::new(), Vec::new());
        for daemon in accused {
            let Some(group) = self.record.groups.get_mut(&daemon) else { continue };
            group.is_cause = group.members.len() == 1;
            if group.is_cause {
                self.record.cause_templates.extend(group.members.values().cloned());
                findings.extend(group.members.keys().map(|id| Finding::Cause { workload: id.clone() }));
            } else {
                still_suspect.extend(mem::take(&mut group.members));
            }
        }
        // The faults of the shared daemon are explained, so the next one there counts as a first.
        self.last_fault = None;
        let QuarantineRecord { groups, suspect_templates, cause_templates, .. } = &mut self.record;
        groups.retain(|_, group| group.is_cause || group.members.values().any(|t| cause_templates.contains(t)));
        let replicas = groups.values().filter(|group| !group.is_cause).flat_map(|group| group.members.values());
        *suspect_templates = replicas.chain(still_suspect.iter().map(|(_, template)| template)).cloned().collect();
        if still_suspect.is_empty() {
            self.search.1 = MIN_REPLICA_SEARCH.max(3 * self.fault_gap);
        }
        self.divide(still_suspect, seen.spare_servers);
        findings
    }

    /// Makes at least two groups, or the search could not narrow. The memory that is kept back from shares covers that.
    fn divide(&mut self, workloads: Vec<(String, String)>, spare_servers: usize) {
        let count = spare_servers.max(2).min(workloads.len());
        for first in 0..count {
            self.add_group(Group {
                members: workloads[first..].iter().step_by(count).cloned().collect(),
                is_cause: false,
            });
        }
    }

    fn add_group(&mut self, group: Group) {
        self.record.last_daemon += 1;
        self.record.groups.insert(self.record.last_daemon, group);
    }

    fn clear_suspects(&mut self) {
        self.record.suspect_templates.clear();
        self.record.groups.retain(|_, group| group.is_cause);
    }

    fn forget(&mut self, seen: &Observation, now: Instant) {
        // A front end that cannot read its workloads' settings does not know their templates.
        let is_suspect = |Workload { id, template, .. }: &Workload| {
            self.record.suspect_templates.contains(template)
                || (self.daemon_of(id) != SHARED_DAEMON && !self.is_cause(id))
        };
        if seen.workloads.iter().any(is_suspect) {
            self.suspect_last_seen = now;
        }
        if now - self.search.0 >= self.search.1 || now - self.suspect_last_seen >= ABSENCE_LIMIT {
            self.clear_suspects();
        }
        let QuarantineRecord { groups, cause_templates, known, .. } = &mut self.record;
        groups.retain(|_, group| group.members.keys().any(|id| known.contains(id)));
        for group in groups.values_mut().filter(|group| group.is_cause) {
            group.members.retain(|id, _| known.contains(id));
        }
        for workload in &seen.workloads {
            if groups.values().any(|group| group.is_cause && group.members.contains_key(&workload.id)) {
                self.template_last_seen.insert(workload.template.clone(), now);
            }
        }
        let last_seen = &mut self.template_last_seen;
        cause_templates.retain(|template| now - *last_seen.entry(template.clone()).or_insert(now) < TEMPLATE_MEMORY);
        last_seen.retain(|template, _| cause_templates.contains(template));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    /// A workload's template is its name without the digits.
    fn workload(id: &str) -> Workload {
        Workload { id: id.into(), template: id.replace(char::is_numeric, ""), quarantined: false, movable: true }
    }

    struct Gpu {
        quarantine: Quarantine,
        seen: Observation,
        now: Instant,
    }

    impl Gpu {
        fn with(ids: &[&str]) -> Self {
            let workloads = ids.iter().map(|id| workload(id)).collect();
            let (seen, now) = (Observation { workloads, spare_servers: 48, ..Default::default() }, Instant::now());
            Self { quarantine: Quarantine::new(QuarantineRecord::default(), now), seen, now }
        }

        fn wait(&mut self, seconds: u64) -> Vec<Finding> {
            self.now += Duration::from_secs(seconds);
            self.quarantine.update(&self.seen, self.now)
        }

        /// Five seconds pass, and then the daemons of these workloads fault. Every other workload goes on working.
        fn fault(&mut self, ids: &[&str]) -> Vec<Finding> {
            self.seen.faulted = ids.iter().map(|id| self.quarantine.daemon_of(id)).collect();
            self.seen.in_use = &self.daemons() - &self.seen.faulted;
            let mut findings = self.wait(5);
            self.seen.faulted.clear();
            findings.extend(self.wait(1));
            findings
        }

        fn daemons(&self) -> BTreeSet<DaemonId> {
            self.seen.workloads.iter().map(|workload| self.quarantine.daemon_of(&workload.id)).collect()
        }

        fn apart(&self) -> Vec<&str> {
            let ids = self.seen.workloads.iter().map(|workload| workload.id.as_str());
            ids.filter(|id| self.quarantine.daemon_of(id) != SHARED_DAEMON).collect()
        }

        /// After two faults.
        fn searching(ids: &[&str]) -> Self {
            let mut gpu = Self::with(ids);
            assert_eq!((gpu.fault(&ids[..1]), gpu.apart()), (vec![], vec![]));
            let workloads = ids.iter().map(|id| id.to_string()).collect();
            assert_eq!(gpu.fault(&ids[..1]), [Finding::Suspects { workloads, separated: true }]);
            assert_eq!((gpu.daemons().len(), gpu.quarantine.is_searching()), (ids.len(), true));
            gpu
        }
    }

    #[test]
    fn the_third_fault_names_the_cause_and_frees_its_fellow_replicas() {
        let mut gpu = Gpu::searching(&["a1", "a2", "b"]);
        assert_eq!(gpu.fault(&["a2"]), [Finding::Cause { workload: "a2".into() }]);
        assert_eq!((gpu.fault(&["a2"]), gpu.apart()), (vec![], vec!["a1", "a2"]));
        assert_eq!(gpu.wait(54), []);
        assert_eq!((gpu.apart(), gpu.quarantine.is_searching()), (vec!["a2"], false));
    }

    #[test]
    fn replicas_that_all_fault_are_named_in_one_search() {
        let mut gpu = Gpu::searching(&["a1", "a2", "a3", "b"]);
        for id in ["a1", "a2", "a3"] {
            assert_eq!(gpu.fault(&[id]), [Finding::Cause { workload: id.into() }]);
            gpu.wait(40);
            assert_eq!(gpu.apart(), ["a1", "a2", "a3"]);
        }
        assert!(!gpu.quarantine.is_searching());
    }

    #[test]
    fn replacements_share_a_daemon_once_no_memory_is_spare() {
        let mut gpu = Gpu::searching(&["a0", "b"]);
        gpu.fault(&["a0"]);
        gpu.seen.spare_servers = 3;
        gpu.seen.workloads.extend((1..30).map(|n| workload(&format!("a{n}"))));
        assert_eq!((gpu.wait(1).len(), gpu.apart().len(), gpu.quarantine.daemons().len()), (29, 30, 3));
    }

    #[test]
    fn suspects_stay_apart_while_a_workload_that_is_new_each_time_faults_the_shared_daemon() {
        let mut gpu = Gpu::searching(&["a", "b"]);
        for id in ["c", "d", "e", "f"] {
            gpu.seen.workloads = ["a", "b", id].map(workload).into();
            gpu.wait(200);
            assert_eq!((gpu.fault(&[id]), gpu.apart()), (vec![], vec!["a", "b"]));
        }
    }

    #[test]
    fn the_search_goes_on_while_the_suspects_templates_are_unknown() {
        let mut gpu = Gpu::searching(&["a", "b"]);
        gpu.seen.workloads.iter_mut().for_each(|workload| workload.template = format!("UID of {}", workload.id));
        assert_eq!((gpu.wait(100), gpu.apart()), (vec![], vec!["a", "b"]));
    }

    #[test]
    fn a_replacement_stays_apart_also_after_a_restart_of_the_monitor_but_not_for_ever() {
        let mut gpu = Gpu::searching(&["a1", "b"]);
        gpu.fault(&["a1"]);
        let stored = serde_json::to_string(gpu.quarantine.record()).unwrap();
        gpu.quarantine = Quarantine::new(serde_json::from_str(&stored).unwrap(), gpu.now);
        gpu.seen.workloads = ["b", "a2", "c"].map(workload).into();
        assert_eq!((gpu.wait(1), gpu.apart()), (vec![Finding::Replacement { workload: "a2".into() }], vec!["a2"]));

        gpu.seen.workloads.clear();
        gpu.wait(TEMPLATE_MEMORY.as_secs());
        assert_eq!(gpu.quarantine.record, QuarantineRecord { last_daemon: 3, ..Default::default() });
    }

    #[test]
    fn a_job_whose_pod_is_new_after_each_fault_is_found() {
        let mut gpu = Gpu::with(&["job1", "b"]);
        for (id, causes) in [("job1", 0), ("job2", 0), ("job3", 1)] {
            gpu.seen.workloads[0] = workload(id);
            gpu.wait(10);
            let findings = gpu.fault(&[id]);
            assert_eq!(findings.iter().filter(|found| matches!(found, Finding::Cause { .. })).count(), causes);
        }
        assert_eq!(gpu.apart(), ["job3"]);
    }

    #[test]
    fn without_another_fault_or_after_a_hardware_error_the_suspects_go_back() {
        let mut gpu = Gpu::searching(&["a", "b"]);
        gpu.wait(290);
        assert_eq!(gpu.apart(), ["a", "b"]);
        assert_eq!((gpu.wait(10), gpu.apart(), gpu.quarantine.is_searching()), (vec![], vec![], false));

        let mut gpu = Gpu::searching(&["a", "b"]);
        gpu.seen.faulted = [gpu.quarantine.daemon_of("a")].into();
        gpu.wait(5);
        gpu.quarantine.end_search();
        gpu.seen.faulted.clear();
        assert_eq!((gpu.wait(5), gpu.apart()), (vec![], vec![]));
    }

    #[test]
    fn the_search_ends_a_minute_after_the_last_suspect_has_left() {
        let mut gpu = Gpu::searching(&["a", "b"]);
        gpu.seen.workloads = vec![workload("c")];
        for (seconds, is_searching) in [(59, true), (1, false)] {
            gpu.wait(seconds);
            assert_eq!(gpu.quarantine.is_searching(), is_searching);
        }
    }

    #[test]
    fn rare_faults_keep_the_suspects_apart_for_longer_and_distant_ones_not_at_all() {
        for (gap, apart) in [(1000, 2), (2000, 0)] {
            let mut gpu = Gpu::with(&["a", "b"]);
            gpu.fault(&["a"]);
            gpu.wait(gap);
            gpu.fault(&["a"]);
            gpu.wait(2 * gap);
            assert_eq!(gpu.apart().len(), apart);
        }
    }

    #[test]
    fn a_fault_of_every_daemon_names_no_one_and_one_of_some_names_each() {
        let mut gpu = Gpu::searching(&["a", "b", "c"]);
        assert_eq!((gpu.fault(&["a", "b", "c"]), gpu.apart().len()), (vec![], 3));
        assert_eq!((gpu.fault(&["a", "c"]).len(), gpu.apart()), (2, vec!["a", "c"]));
    }

    #[test]
    fn a_workload_that_came_after_the_first_fault_is_no_suspect() {
        let mut gpu = Gpu::with(&["a"]);
        gpu.fault(&["a"]);
        gpu.seen.workloads = vec![workload("b")];
        assert_eq!((gpu.fault(&["b"]), gpu.quarantine.is_searching()), (vec![], false));
    }

    #[test]
    fn workloads_that_cannot_move_are_only_reported() {
        let mut gpu = Gpu::with(&["a"]);
        gpu.seen.workloads[0].movable = false;
        gpu.fault(&["a"]);
        assert_eq!(gpu.fault(&["a"]), [Finding::Suspects { workloads: vec!["a".into()], separated: false }]);
        assert_eq!((gpu.apart(), gpu.quarantine.is_searching()), (vec![], true));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn however_little_memory_is_spare_only_the_cause_is_named(
            count in 1..40usize, cause: prop::sample::Index, spare_servers in 0..10usize,
        ) {
            let ids: Vec<_> = (0..count).map(|n| format!("a{n}")).collect();
            let mut gpu = Gpu::with(&Vec::from_iter(ids.iter().map(String::as_str)));
            gpu.seen.spare_servers = spare_servers;
            let (cause, mut named) = (cause.get(&ids).as_str(), Vec::new());
            for _ in 0..8 {
                named.extend(gpu.fault(&[cause]).into_iter().filter(|found| matches!(found, Finding::Cause { .. })));
                prop_assert!(gpu.quarantine.daemons().len() <= spare_servers.max(2));
            }
            gpu.wait(60);
            prop_assert_eq!((named, gpu.apart()), (vec![Finding::Cause { workload: cause.into() }], vec![cause]));
        }
    }
}
