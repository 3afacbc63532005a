//! The room on one node's GPUs, and the seats that a pod would take there.

use std::{collections::BTreeMap, sync::Arc};

use gpushare_api::node::Mode;

use super::{
    claim::{Claim, Guest},
    refusal::Refusal,
};

/// A claim with what the rest of the cluster adds to it.
#[derive(Clone, Copy)]
pub struct Wish<'a> {
    pub claim: &'a Claim,
    /// The UUIDs of the GPUs to which `SameGpu` ties it, if it is tied yet.
    pub anchors: Option<&'a BTreeMap<Arc<str>, u32>>,
    /// Its namespace may keep one more GPU from others.
    pub may_isolate: bool,
    /// Its namespace is within its limit, so a GPU that it keeps may pass from one of its shares to another.
    pub may_take_over: bool,
}

/// One pod's hold on one GPU.
#[derive(Clone, Debug)]
pub struct Seat {
    pub guest: Arc<Guest>,
    /// None: the whole GPU.
    pub gib: Option<u32>,
    pub contexts: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Card {
    pub uuid: Arc<str>,
    /// As [`super::claim::words`] gives it. Cards of one model share it, so that it is matched once.
    pub model: Arc<str>,
    pub shareable: u32,
    pub healthy: bool,
    /// How pods that are gone still hold it, by the plugin's last word. It changes mode only once they have let go.
    pub lingering: Mode,
    pub seats: Vec<Seat>,
    /// The seated pods' [`Claim::share_bit`]s. Reading the pods themselves is most of the cost of a search.
    pub share_bits: u64,
    pub free: i64,
    pub contexts_left: i64,
    pub held_whole: bool,
    /// A pod with isolation is on it.
    pub kept: bool,
    /// The pod whose namespace counts it as kept. [`Self::without`] remembers it.
    pub keeper: Option<Arc<Guest>>,
}

impl Card {
    pub fn add(&mut self, seat: Seat) {
        self.free -= i64::from(seat.gib.unwrap_or(0));
        self.contexts_left -= i64::from(seat.contexts);
        self.held_whole |= seat.gib.is_none();
        self.share_bits |= seat.guest.claim.share_bit;
        if seat.gib.is_some() && seat.guest.claim.isolated {
            self.kept = true;
            self.keeper.get_or_insert_with(|| seat.guest.clone());
        }
        self.seats.push(seat);
    }

    /// The card as it will be once the pods that `ends` picks have left.
    pub fn without(&self, ends: impl Fn(&Guest) -> bool) -> Self {
        let mut card = Self {
            uuid: self.uuid.clone(),
            model: self.model.clone(),
            lingering: Mode::Free,
            seats: Vec::new(),
            share_bits: 0,
            free: self.shareable.into(),
            contexts_left: self.contexts_left + self.seats.iter().map(|seat| i64::from(seat.contexts)).sum::<i64>(),
            held_whole: false,
            kept: false,
            keeper: self.keeper.clone(),
            ..*self
        };
        self.seats.iter().filter(|seat| !ends(&seat.guest)).for_each(|seat| card.add(seat.clone()));
        card
    }

    pub fn takes_whole(&self, claim: &Claim) -> bool {
        self.seats.is_empty() && self.healthy && self.lingering != Mode::Shared && claim.accepts(&self.model)
    }

    pub fn takes_share(&self, wish: Wish) -> Result<(), Refusal> {
        if wish.claim.accepts(&self.model) { self.has_seat(wish) } else { Err(Refusal::WrongModel) }
    }

    fn has_seat(&self, wish: Wish) -> Result<(), Refusal> {
        let claim = wish.claim;
        let require = |holds: bool, refusal| if holds { Ok(()) } else { Err(refusal) };
        let full = |refusal| if wish.anchors.is_some() { Refusal::ShareGpuFull } else { refusal };
        require(self.shareable >= claim.gib, Refusal::TooSmall)?;
        require(wish.anchors.is_none_or(|anchors| anchors.contains_key(&self.uuid)), Refusal::ShareIsElsewhere)?;
        require(self.healthy, Refusal::Unhealthy)?;
        let shareable = !self.held_whole && self.lingering != Mode::Whole;
        require(shareable && self.free >= claim.gib.into(), full(Refusal::NoRoom))?;
        require(self.contexts_left >= claim.sizes.len() as i64, full(Refusal::NoContexts))?;
        if claim.isolated || self.kept {
            let refusal = if claim.isolated { Refusal::NoGpuToItself } else { Refusal::KeptByOthers };
            require(self.siblings(claim) == self.seats.len(), refusal)?;
            let counted = self.keeper.as_ref().is_some_and(|keeper| keeper.claim.namespace == claim.namespace);
            require(self.kept || wish.may_isolate || (counted && wish.may_take_over), Refusal::IsolationLimit)?;
        }
        Ok(())
    }

    fn siblings(&self, claim: &Claim) -> usize {
        if self.share_bits & claim.share_bit == 0 {
            return 0;
        }
        self.seats.iter().filter(|seat| claim.share.is_some() && seat.guest.claim.share == claim.share).count()
    }

    /// A GPU in use comes before an empty one, which could still be given whole. The first pod of a `SameGpu` share
    /// takes the emptiest instead, for those that must follow it.
    fn rank(&self, claim: &Claim, siblings_on_node: usize) -> Rank {
        let siblings = if claim.spread { self.siblings(claim) } else { 0 };
        match claim.same_gpu {
            true => (0, 0, false, -self.free),
            false => (siblings, siblings_on_node, self.seats.is_empty(), self.free),
        }
    }
}

/// The lower, the better. Ranks compare across nodes.
pub type Rank = (usize, usize, bool, i64);

/// Where a pod goes on a node, by index into [`Room::cards`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fit {
    pub shared: Option<usize>,
    pub whole: Vec<usize>,
    pub rank: Rank,
}

/// Amounts of the three resources.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sums {
    pub gib: i64,
    pub whole: i64,
    pub sidecars: i64,
}

impl Sums {
    pub fn add(&mut self, times: i64, claim: &Claim) {
        self.gib += times * i64::from(claim.gib);
        self.whole += times * i64::from(claim.whole);
        self.sidecars += times * i64::from(claim.sidecars);
    }

    pub fn covers(&self, claim: &Claim) -> bool {
        let covers = |left: i64, asked: u32| asked == 0 || left >= asked.into();
        covers(self.gib, claim.gib) && covers(self.whole, claim.whole) && covers(self.sidecars, claim.sidecars)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Room {
    pub cards: Vec<Card>,
    /// The node has the label that gives its GPUs to gpushare.
    pub enabled: bool,
    /// The plugin takes new pods.
    pub open: bool,
    pub fixed_mode: Option<Mode>,
    /// A pod is on a GPU that is not known.
    pub unsettled: bool,
    /// The Node's allocatable less its pods' requests. The kubelet fails a pod that this does not cover.
    pub left: Sums,
}

impl Room {
    pub fn fit(&self, wish: Wish) -> Result<Fit, Refusal> {
        let claim = wish.claim;
        if self.cards.is_empty() {
            return Err(if self.enabled { Refusal::NotServing } else { Refusal::NotEnabled });
        }
        if matches!(
            (self.fixed_mode, claim.gib, claim.whole),
            (Some(Mode::Whole), 1.., _) | (Some(Mode::Shared), _, 1..)
        ) {
            return Err(Refusal::FixedMode);
        }
        match self.choose(wish) {
            Err(refusal) if self.open || refusal < Refusal::NotServing => Err(refusal),
            Ok(_) if self.open && self.unsettled => Err(Refusal::Unsettled),
            Ok(fit) if self.open && self.left.covers(claim) => Ok(fit),
            _ => Err(Refusal::NotServing),
        }
    }

    fn choose(&self, wish: Wish) -> Result<Fit, Refusal> {
        let claim = wish.claim;
        let mut fit = if claim.whole > 0 { self.choose_whole(claim)? } else { Fit::default() };
        if claim.gib == 0 {
            return Ok(fit);
        }
        let siblings = if claim.spread { self.cards.iter().map(|card| card.siblings(claim)).sum() } else { 0 };
        let mut nearest = Refusal::WrongModel;
        let accepted = self.cards.chunk_by(|a, b| Arc::ptr_eq(&a.model, &b.model)).flat_map(|alike| {
            let accepts = claim.accepts(&alike[0].model);
            alike.iter().map(move |card| accepts.then_some(card))
        });
        for (index, card) in accepted.enumerate() {
            let Some(card) = card.filter(|_| !fit.whole.contains(&index)) else { continue };
            match card.has_seat(wish).map(|()| card.rank(claim, siblings)) {
                Ok(rank) if fit.shared.is_none() || rank < fit.rank => (fit.shared, fit.rank) = (Some(index), rank),
                Ok(_) => {}
                Err(refusal) => nearest = nearest.max(refusal),
            }
        }
        if fit.shared.is_some() { Ok(fit) } else { Err(nearest) }
    }

    /// The smallest empty GPUs, on the node that has the fewest.
    fn choose_whole(&self, claim: &Claim) -> Result<Fit, Refusal> {
        let count = claim.whole as usize;
        let suitable = || self.cards.iter().filter(|card| claim.accepts(&card.model));
        let mut whole: Vec<_> = (0..self.cards.len()).filter(|index| self.cards[*index].takes_whole(claim)).collect();
        match suitable().count() {
            0 => Err(Refusal::WrongModel),
            all if all < count + usize::from(claim.gib > 0) => Err(Refusal::TooFewGpus),
            _ if suitable().filter(|card| card.healthy).count() < count => Err(Refusal::Unhealthy),
            _ if whole.len() < count => Err(Refusal::NoWholeGpu),
            _ => {
                let rank = (0, 0, false, whole.len() as i64);
                whole.sort_by_key(|index| self.cards[*index].shareable);
                whole.truncate(count);
                Ok(Fit { shared: None, whole, rank })
            }
        }
    }

    pub fn seat(&mut self, guest: &Arc<Guest>, fit: &Fit) {
        let claim = &guest.claim;
        if let Some(index) = fit.shared {
            self.cards[index].add(Seat {
                guest: guest.clone(),
                gib: Some(claim.gib),
                contexts: claim.sizes.len() as u32,
            });
        }
        for index in &fit.whole {
            self.cards[*index].add(Seat { guest: guest.clone(), gib: None, contexts: 0 });
        }
        self.left.add(-1, claim);
    }

    /// The room as it will be once the pods that `ends` picks have left.
    pub fn without(&self, ends: impl Fn(&Guest) -> bool) -> Self {
        let mut left = self.left;
        let ending: BTreeMap<_, _> =
            self.guests().filter(|guest| ends(guest)).map(|guest| (&guest.key, guest)).collect();
        ending.values().for_each(|guest| left.add(1, &guest.claim));
        Self { cards: self.cards.iter().map(|card| card.without(&ends)).collect(), left, ..*self }
    }

    /// The seated pods, each once for every GPU that it is on.
    pub fn guests(&self) -> impl Iterator<Item = &Arc<Guest>> {
        self.cards.iter().flat_map(|card| &card.seats).map(|seat| &seat.guest)
    }

    /// The UUIDs of a fit, as [`Guest::plan`] has them.
    pub fn plan(&self, fit: &Fit) -> Vec<String> {
        fit.shared.iter().chain(&fit.whole).map(|index| self.cards[*index].uuid.to_string()).collect()
    }

    /// The most GiB that a GPU of a model that the claim accepts could ever give.
    pub fn largest(&self, claim: &Claim) -> u32 {
        self.cards.iter().filter(|card| claim.accepts(&card.model)).map(|card| card.shareable).max().unwrap_or(0)
    }
}
