//! Who holds what on every GPU of the cluster. It follows the API server and adds only the binds that are under way.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use gpushare_api::{
    GpuNode,
    names::{MAX_ISOLATED_GPUS_LABEL, WHOLE_RESOURCE},
};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::ResourceExt;

use super::{
    book::{Book, Offer, Report},
    claim::{Claim, Guest, Stage},
    refusal::Refusal,
    room::{Fit, Room, Wish},
};
use crate::watch::Key;

#[derive(clap::Args, Clone, Debug)]
#[group(skip)]
pub struct Settings {
    /// The resource under which whole GPUs are offered.
    #[arg(long, default_value = WHOLE_RESOURCE)]
    pub whole_gpu_resource: String,
    /// The most GPUs that a namespace's shares may keep from others, unless its label says otherwise. Left out: any.
    #[arg(long)]
    pub max_isolated_gpus: Option<u32>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { whole_gpu_resource: WHOLE_RESOURCE.into(), max_isolated_gpus: None }
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    settings: Settings,
    guests: HashMap<Key, Arc<Guest>>,
    books: HashMap<String, Book>,
    isolation_limits: HashMap<String, u32>,
    tallies: Tallies,
    revision: u64,
    /// The nodes, by [`Book::revision`].
    edited: BTreeMap<u64, String>,
}

/// What reaches across nodes.
#[derive(Debug, Default)]
struct Tallies {
    /// For each share, its `SameGpu` pods on each GPU.
    anchors: HashMap<Arc<str>, BTreeMap<Arc<str>, u32>>,
    /// For each namespace, the GPUs that it keeps from others.
    isolated: HashMap<String, u32>,
}

impl Tallies {
    /// Counts a node in (1) or out (-1).
    fn count(&mut self, room: &Room, step: i32) {
        for card in &room.cards {
            let guests = || card.seats.iter().filter(|seat| seat.gib.is_some()).map(|seat| &seat.guest);
            if let Some(keeper) = guests().find(|guest| guest.claim.isolated) {
                let count = self.isolated.entry(keeper.claim.namespace.clone()).or_default();
                *count = count.saturating_add_signed(step);
                if *count == 0 {
                    self.isolated.remove(&keeper.claim.namespace);
                }
            }
            for share in guests().filter(|g| g.claim.same_gpu && !g.leaving).filter_map(|g| g.claim.share.as_ref()) {
                let gpus = self.anchors.entry(share.clone()).or_default();
                let count = gpus.entry(card.uuid.clone()).or_default();
                *count = count.saturating_add_signed(step);
                gpus.retain(|_, count| *count > 0);
                if gpus.is_empty() {
                    self.anchors.remove(share);
                }
            }
        }
    }
}

/// What the API server says. `None` is an object that is gone.
impl Ledger {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn set_node(&mut self, name: &str, node: Option<&Node>) {
        let offer = node.map(|node| Offer::of(node, &self.settings.whole_gpu_resource)).unwrap_or_default();
        if self.books.get(name).map_or(&Offer::default(), |book| &book.offer) != &offer {
            self.edit(name, |book| book.offer = offer);
        }
    }

    pub fn set_gpu_node(&mut self, name: &str, node: Option<&GpuNode>) {
        let report = node.map(Report::of).unwrap_or_default();
        if self.books.get(name).is_none_or(|book| book.report != report) {
            self.edit(name, |book| book.report = report);
        }
    }

    /// A limit that is not a whole number allows no isolation: whoever set it meant to limit.
    pub fn set_namespace(&mut self, name: &str, namespace: Option<&Namespace>) {
        match namespace.and_then(|namespace| namespace.labels().get(MAX_ISOLATED_GPUS_LABEL)) {
            Some(limit) => self.isolation_limits.insert(name.into(), limit.parse().unwrap_or(0)),
            None => self.isolation_limits.remove(name),
        };
        self.revision += 1;
    }

    pub fn set_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        let mut guest = pod.and_then(|pod| Guest::of(pod, &self.settings.whole_gpu_resource));
        if let (Some(new), Some(old)) = (&mut guest, self.guests.get(key))
            && (&new.uid, new.stage) == (&old.uid, Stage::Waiting)
        {
            new.lapsed = old.lapsed && new.nominated == old.nominated;
            // A binding names the version that it was made for, so it is void once the pod has another.
            if old.stage == Stage::Reserved || (old.stage, old.version) == (Stage::Sent, new.version) {
                (new.stage, new.node, new.plan) = (old.stage, old.node.clone(), old.plan.clone());
            }
        }
        self.put(key, guest);
    }

    fn put(&mut self, key: &Key, guest: Option<Guest>) {
        if self.guests.get(key).map(Arc::as_ref) == guest.as_ref() {
            return;
        }
        let guest = guest.map(Arc::new);
        let old = match &guest {
            Some(guest) => self.guests.insert(key.clone(), guest.clone()),
            None => self.guests.remove(key),
        };
        let home = guest.as_ref().and_then(|guest| guest.home());
        if let Some(former) = old.as_ref().and_then(|old| old.home()).filter(|former| Some(*former) != home) {
            self.edit(former, |book| drop(book.guests.remove(key)));
        }
        if let (Some(home), Some(guest)) = (home, &guest) {
            self.edit(home, |book| drop(book.guests.insert(key.clone(), guest.clone())));
        }
    }

    fn edit(&mut self, node: &str, change: impl FnOnce(&mut Book)) {
        let book = self.books.entry(node.into()).or_default();
        self.tallies.count(&book.room, -1);
        change(book);
        book.balance();
        self.tallies.count(&book.room, 1);
        self.revision += 1;
        self.edited.remove(&std::mem::replace(&mut book.revision, self.revision));
        if book.is_blank() {
            self.books.remove(node);
        } else {
            self.edited.insert(self.revision, node.into());
        }
    }
}

/// Questions.
impl Ledger {
    /// It grows whenever room may have changed.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn edited_after(&self, revision: u64) -> impl Iterator<Item = &String> {
        self.edited.range(revision + 1..).map(|(_, node)| node)
    }

    pub fn claim_of(&self, pod: &Pod) -> Claim {
        Claim::of(pod, &self.settings.whole_gpu_resource)
    }

    pub fn guest(&self, key: &Key) -> Option<&Arc<Guest>> {
        self.guests.get(key)
    }

    pub fn guests(&self) -> impl Iterator<Item = &Arc<Guest>> {
        self.guests.values()
    }

    pub fn book(&self, node: &str) -> Option<&Book> {
        self.books.get(node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &String> {
        self.books.keys()
    }

    pub fn nominees(&self) -> impl Iterator<Item = &Arc<Guest>> {
        self.books.values().flat_map(|book| &book.nominees)
    }

    pub fn wish<'a>(&'a self, claim: &'a Claim) -> Wish<'a> {
        let limit = self.isolation_limits.get(&claim.namespace).copied().or(self.settings.max_isolated_gpus);
        let kept = self.tallies.isolated.get(&claim.namespace).copied().unwrap_or(0);
        Wish {
            claim,
            anchors: claim.share.as_ref().filter(|_| claim.same_gpu).and_then(|share| self.tallies.anchors.get(share)),
            may_isolate: limit.is_none_or(|limit| kept < limit),
            may_take_over: limit.is_none_or(|limit| kept <= limit),
        }
    }

    /// The node's room for this pod: less what is kept for the nominees that come before it.
    pub fn room_for<'a>(&self, book: &'a Book, key: &Key, claim: &Claim) -> Cow<'a, Room> {
        let mut room = Cow::Borrowed(&book.room);
        for nominee in book.nominees.iter().take_while(|n| n.key != *key && n.claim.priority >= claim.priority) {
            let wish = self.wish(&nominee.claim);
            if let Ok(fit) = room.fit(wish).or_else(|_| room.without(|guest| guest.leaving).fit(wish)) {
                room.to_mut().seat(nominee, &fit);
            }
        }
        room
    }

    /// The node on which room is kept for the pod, and how it fits there.
    pub fn fit_at_home(&self, key: &Key, wish: Wish) -> Option<(&str, Result<Fit, Refusal>)> {
        let home = self.guests.get(key)?.home()?;
        Some((home, self.fit(key, wish, home)))
    }

    /// Where the pod would go on the node. The fit is empty where another plugin hands out what the pod asks for.
    pub fn fit(&self, key: &Key, wish: Wish, node: &str) -> Result<Fit, Refusal> {
        let book = self.books.get(node);
        let renamed = self.settings.whole_gpu_resource != WHOLE_RESOURCE;
        // A node that has lost its label is ours until its GpuNode is gone.
        let foreign = || renamed && book.is_none_or(|book| book.room.cards.is_empty());
        if wish.claim.gib == 0 && wish.claim.sidecars == 0 && (wish.claim.whole == 0 || foreign()) {
            return Ok(Fit { rank: (usize::MAX, 0, false, 0), ..Fit::default() });
        }
        let book = book.ok_or(Refusal::NotEnabled)?;
        let room = self.room_for(book, key, wish.claim);
        room.fit(wish).map_err(|refusal| {
            let nominated = book.nominees.iter().any(|nominee| nominee.key == *key);
            if nominated && room.without(|guest| guest.leaving).fit(wish).is_ok() {
                Refusal::Preempting
            } else {
                refusal
            }
        })
    }
}

/// The steps of a bind: [`Self::reserve`], wait for [`Self::is_clear`], [`Self::send`]. [`Self::release`] undoes them.
impl Ledger {
    /// Chooses the pod's GPUs on the node, afresh if it had some reserved, and keeps the room.
    /// `None`: the ledger has no such unbound pod.
    pub fn reserve(&mut self, key: &Key, node: &str) -> Option<Result<(), Refusal>> {
        self.release(key);
        let guest = self.guests.get(key).filter(|guest| guest.stage == Stage::Waiting)?.clone();
        Some(self.fit(key, self.wish(&guest.claim), node).map(|fit| {
            let plan = self.books.get(node).map(|book| book.room.plan(&fit)).unwrap_or_default();
            self.put(key, Some(Guest { stage: Stage::Reserved, node: Some(node.into()), plan, ..(*guest).clone() }));
        }))
    }

    /// Whether the bind rule lets the reserved pod be bound now.
    pub fn is_clear(&self, key: &Key) -> bool {
        let reserved = self.guests.get(key).filter(|guest| guest.stage == Stage::Reserved && !guest.plan.is_empty());
        reserved.is_none_or(|guest| guest.home().and_then(|node| self.book(node)).is_none_or(|b| b.is_clear_for(guest)))
    }

    /// Counts the reserved pod as bound, and gives what its binding must say.
    pub fn send(&mut self, key: &Key) -> Option<Arc<Guest>> {
        self.amend(key, |guest| (guest.stage == Stage::Reserved).then(|| Guest { stage: Stage::Sent, ..guest.clone() }))
    }

    /// The compute limit for the pod's planned GPU, if the pod's limit depends on its GPU.
    pub fn compute_limit(&self, guest: &Guest) -> Option<u32> {
        let chip = self.book(guest.node.as_ref()?)?.chip(guest.shared_gpu()?)?;
        Some(chip.limit_for(guest.requested_compute_limit?))
    }

    pub fn release(&mut self, key: &Key) {
        self.amend(key, |guest| {
            let unbound = matches!(guest.stage, Stage::Reserved | Stage::Sent);
            unbound.then(|| Guest { stage: Stage::Waiting, node: None, plan: Vec::new(), ..guest.clone() })
        });
    }

    /// Stops or resumes keeping room for a nominated pod.
    pub fn set_lapsed(&mut self, key: &Key, lapsed: bool) {
        self.amend(key, |guest| Some(Guest { lapsed, ..guest.clone() }));
    }

    fn amend(&mut self, key: &Key, change: impl FnOnce(&Guest) -> Option<Guest>) -> Option<Arc<Guest>> {
        let guest = change(self.guests.get(key)?)?;
        self.put(key, Some(guest));
        self.guests.get(key).cloned()
    }
}
