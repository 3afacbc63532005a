//! The pods that *filter* turned away. The scheduler knows nothing of GPUs, so it would not look at them again for
//! minutes: this finds when it should, and when pods of lower priority should end for one.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet, hash_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use kube::core::ObjectMeta;

use super::{
    claim::{Claim, Guest, Stage},
    ledger::Ledger,
    preemption::{self, Budgets, Victims},
    refusal::Refusal,
};
use crate::watch::Key;

/// How long the scheduler's word holds that a node suits a pod in all but its GPUs. No pod ends on older word.
const FRESH: Duration = Duration::from_secs(2);
/// How long a pod that the scheduler is about to retry keeps its place before those of lower priority.
const PLACE_KEPT: Duration = Duration::from_secs(5);
/// How long room that was made for a pod stays kept. The pod may have become unschedulable for another reason.
const ROOM_KEPT: Duration = Duration::from_secs(30);
/// How long a preemption that the API server refused is not tried again.
const REST: Duration = Duration::from_secs(10);
/// How long a preemption that was decided bars another for the same pod. By then its pods show it.
const DECISION_KEPT: Duration = Duration::from_secs(5);
/// One free seat may suit thousands of pods. Waking a few at a time lets the scheduler fill it first.
const MOST_WAKES: usize = 8;

#[derive(Debug)]
pub enum Step {
    /// Have the scheduler try the pod again.
    Wake(Arc<Guest>),
    Preempt {
        guest: Arc<Guest>,
        node: String,
        victims: Victims,
    },
}

/// What the pods of one workload have in common, so that it is stored and weighed once.
#[derive(Debug, Eq, Hash, PartialEq)]
struct Case {
    claim: Claim,
    /// The nodes that suit in all but their GPUs.
    nodes: Vec<String>,
    /// What the pod was told. None: an earlier process told it.
    told: Option<BTreeSet<Refusal>>,
}

#[derive(Debug)]
struct Wait {
    uid: String,
    case: Arc<Case>,
    since: Instant,
    /// The scheduler has it again.
    woken: bool,
    /// The ledger has had the pod. The scheduler may hear of a new one first.
    seen: bool,
    /// When preemption for it last failed.
    failed: Option<Instant>,
}

#[derive(Clone)]
enum Prospect {
    Fits,
    Preempts(String, Victims),
    /// It is refused, but not for the reason that it was told.
    Differs,
    Same,
}

#[derive(Debug, Default)]
pub struct Waiting {
    pods: HashMap<Key, Wait>,
    /// Each with a revision of the ledger at which it fitted nowhere, or 0.
    cases: HashMap<Arc<Case>, u64>,
    /// Since when each nominated pod has had its room.
    served: HashMap<Key, Instant>,
    /// By the pod's UID, when a preemption was last decided for it, and where. None: the scheduler chooses the node.
    decided: HashMap<String, (Instant, Option<String>)>,
}

impl Waiting {
    pub fn count(&self) -> usize {
        self.pods.len()
    }

    pub fn refuse(
        &mut self,
        pod: &ObjectMeta,
        claim: Claim,
        mut nodes: Vec<String>,
        told: BTreeSet<Refusal>,
        now: Instant,
    ) {
        nodes.sort_unstable();
        self.insert(Key::of(pod), pod.uid.clone().unwrap_or_default(), Case { claim, nodes, told: Some(told) }, now);
    }

    /// Takes on the pods that an earlier process refused, which the scheduler may have outlived.
    pub fn adopt(&mut self, ledger: &Ledger, now: Instant) {
        let nodes: Vec<_> = ledger.nodes().cloned().collect();
        for guest in ledger.guests().filter(|guest| guest.stage == Stage::Waiting) {
            self.insert(
                guest.key.clone(),
                guest.uid.clone(),
                Case { claim: guest.claim.clone(), nodes: nodes.clone(), told: None },
                now,
            );
        }
    }

    fn insert(&mut self, key: Key, uid: String, case: Case, now: Instant) {
        let case = self.cases.get_key_value(&case).map_or_else(|| Arc::new(case), |(known, _)| known.clone());
        self.cases.entry(case.clone()).or_default();
        self.pods.insert(key, Wait { uid, case, since: now, woken: false, seen: false, failed: None });
    }

    /// Notes that the scheduler got the pod back at `at`, unless the pod has been refused again since.
    pub fn mark_woken(&mut self, key: &Key, at: Instant) {
        if let Some(wait) = self.pods.get_mut(key).filter(|wait| wait.since <= at) {
            (wait.woken, wait.since) = (true, at);
        }
    }

    pub fn mark_preemption_failed(&mut self, key: &Key, at: Instant) {
        if let Some(wait) = self.pods.get_mut(key) {
            wait.failed = Some(at);
            self.decided.remove(&wait.uid);
        }
    }

    /// Notes that the scheduler is about to end pods for this one.
    pub fn leave_to_scheduler(&mut self, uid: String, now: Instant) {
        self.decided.insert(uid, (now, None));
    }

    /// The node on which [`Self::steps`] has just decided to end pods for this one.
    pub fn preempting_on(&self, uid: &str, now: Instant) -> Option<&str> {
        self.decided.get(uid).filter(|(at, _)| now - *at < DECISION_KEPT)?.1.as_deref()
    }

    pub fn forget(&mut self, key: &Key) {
        self.pods.remove(key);
    }

    /// The nodes on which a waiting pod above `priority` fits now. It was refused a moment before the room appeared.
    pub fn claimed_above(&self, ledger: &Ledger, priority: i32) -> HashSet<&str> {
        let live = self.cases.iter().filter(|(case, _)| Arc::strong_count(case) > 1 && case.told.is_some());
        let nobody = &Key::default();
        live.filter(|(case, _)| case.claim.priority > priority)
            .flat_map(|(case, full_at)| {
                let wish = ledger.wish(&case.claim);
                let changed = ledger.edited_after(*full_at).filter_map(|node| case.nodes.binary_search(node).ok());
                changed
                    .map(|index| case.nodes[index].as_str())
                    .filter(move |node| ledger.fit(nobody, wish, node).is_ok())
            })
            .collect()
    }

    /// What to do now, the highest priority first, with one preemption at most. Ask again when it is done.
    pub fn steps(&mut self, ledger: &mut Ledger, budgets: &Budgets, now: Instant) -> Vec<Step> {
        self.tidy(ledger, now);
        let mut queue: Vec<_> = self.pods.iter().filter(|(_, wait)| !wait.woken).collect();
        queue.sort_by_key(|(key, wait)| (Reverse(wait.case.claim.priority), wait.since, *key));
        let mut prospects = HashMap::new();
        let (mut steps, mut rewordings) = (Vec::new(), Vec::new());
        for (key, wait) in queue {
            let Some(guest) = ledger.guest(key).filter(|guest| guest.uid == wait.uid).cloned() else {
                continue;
            };
            let kind = (Arc::as_ptr(&wait.case), guest.home().map(|_| key));
            let left_to_scheduler = matches!(self.decided.get(&wait.uid), Some((_, None)));
            let prospect = match prospects.entry(kind) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let (prospect, is_full) = self.prospect(ledger, budgets, key, &wait.case);
                    self.cases.insert(wait.case.clone(), if is_full { ledger.revision() } else { 0 });
                    new.insert(prospect)
                }
            };
            match prospect.clone() {
                Prospect::Preempts(..) if wait.failed.is_some() || left_to_scheduler => {}
                Prospect::Preempts(node, victims) if wait.case.told.is_some() && now - wait.since < FRESH => {
                    self.decided.insert(wait.uid.clone(), (now, Some(node.clone())));
                    steps.push(Step::Preempt { guest, node, victims });
                    return steps;
                }
                // The search goes on: those whom the scheduler has just refused are at the end of the queue.
                _ if steps.len() == MOST_WAKES => {}
                Prospect::Fits | Prospect::Preempts(..) => steps.push(Step::Wake(guest)),
                Prospect::Differs => rewordings.push(Step::Wake(guest)),
                Prospect::Same => {}
            }
        }
        steps.into_iter().chain(rewordings).take(MOST_WAKES).collect()
    }

    /// With whether it fits on none of its nodes.
    fn prospect(&self, ledger: &Ledger, budgets: &Budgets, key: &Key, case: &Case) -> (Prospect, bool) {
        let wish = ledger.wish(&case.claim);
        let mut refusals = BTreeSet::new();
        let mut claimed = None;
        for node in &case.nodes {
            refusals.insert(match ledger.fit(key, wish, node) {
                Err(refusal) => refusal,
                Ok(_) => {
                    let claimed = claimed.get_or_insert_with(|| self.claimed_above(ledger, case.claim.priority));
                    if !claimed.contains(node.as_str()) {
                        return (Prospect::Fits, false);
                    }
                    Refusal::OthersFirst
                }
            });
        }
        let is_full = claimed.is_none();
        // The node that the scheduler nominated is not among the case's until its victims have given back their CPU.
        let provided = matches!(ledger.fit_at_home(key, wish), Some((_, Ok(_) | Err(Refusal::Preempting))));
        if case.claim.preempts && !provided && refusals.last().is_some_and(|nearest| *nearest < Refusal::Preempting) {
            let options = case.nodes.iter().filter_map(|node| {
                let victims = preemption::victims(ledger, budgets, key, wish, node, &[])?;
                // With no victim and the nomination in place, there is nothing left to do but wait.
                let nominated = ledger.guest(key).is_some_and(|guest| guest.home() == Some(node));
                (!(victims.is_empty() && nominated)).then_some((node, victims))
            });
            if let Some((node, victims)) = options.min_by_key(|(_, victims)| preemption::cost(victims)) {
                return (Prospect::Preempts(node.clone(), victims), is_full);
            }
        }
        let differs = case.told.as_ref().is_some_and(|told| *told != refusals);
        (if differs { Prospect::Differs } else { Prospect::Same }, is_full)
    }

    /// Whether [`Self::steps`] could change its answer by the passing of time alone.
    pub fn has_timers(&self) -> bool {
        !self.served.is_empty()
            || !self.decided.is_empty()
            || self.pods.values().any(|wait| wait.woken || !wait.seen || wait.failed.is_some())
    }

    fn tidy(&mut self, ledger: &mut Ledger, now: Instant) {
        self.pods.retain(|key, wait| {
            let is_recent = now - wait.since < PLACE_KEPT;
            let Some(guest) = ledger.guest(key).filter(|guest| guest.uid == wait.uid) else {
                return !wait.seen && is_recent;
            };
            wait.seen = true;
            wait.failed.take_if(|failed| now - *failed > REST);
            guest.stage <= Stage::Reserved && !guest.leaving && (!wait.woken || is_recent)
        });
        self.decided.retain(|_, (at, _)| now - *at < DECISION_KEPT);
        self.cases.retain(|case, _| Arc::strong_count(case) > 1);
        let has_room = |guest: &&Arc<Guest>| {
            guest.home().is_some_and(|node| ledger.fit(&guest.key, ledger.wish(&guest.claim), node).is_ok())
        };
        let since = |key: &Key| (key.clone(), self.served.get(key).copied().unwrap_or(now));
        self.served = ledger.nominees().filter(has_room).map(|guest| since(&guest.key)).collect();
        for (key, _) in self.served.extract_if(|_, since| now - *since > ROOM_KEPT) {
            ledger.set_lapsed(&key, true);
        }
    }
}
