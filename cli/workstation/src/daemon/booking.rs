//! Chooses a run's GPU, and says who holds the memory if none has room. Nothing here does I/O.
//!
//! A run with `--memory` has that much kept for it. One without has nothing kept: it may use what the others leave, and
//! counts for what it uses now.

use gpushare_api::{gpu::MAX_CONTEXTS, gpu_model};
use gpushare_node::gpu::GpuInfo;

/// How many of a GPU's runs a message names.
const MAX_NAMED: usize = 8;

/// One GPU as it is now.
#[derive(Clone, Debug, Default)]
pub struct Card {
    pub info: GpuInfo,
    /// Why it cannot be used.
    pub problem: Option<String>,
    /// The shareable memory that is lost to programs that are not this user's runs.
    pub external_gib: u32,
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, Default)]
pub struct Holder {
    pub pid: u32,
    pub command: String,
    pub booked_gib: Option<u32>,
    pub used_mib: u64,
}

impl Holder {
    pub fn gib(&self) -> u32 {
        self.booked_gib.unwrap_or((self.used_mib.div_ceil(1024) as u32).max(1))
    }
}

impl Card {
    pub fn free_gib(&self) -> u32 {
        self.info.shareable_gib().saturating_sub(self.external_gib + self.holders.iter().map(Holder::gib).sum::<u32>())
    }

    fn has_room(&self, gib: u32) -> bool {
        self.problem.is_none() && self.free_gib() >= gib && self.holders.len() < MAX_CONTEXTS as usize
    }

    fn describe(&self) -> String {
        let GpuInfo { index, model, .. } = &self.info;
        if let Some(problem) = &self.problem {
            return format!("GPU {index} ({model}) cannot be used: {problem}");
        }
        let holder = |run: &Holder| format!("{} GiB by run {} ({})", run.gib(), run.pid, run.command);
        let mut held: Vec<_> = self.holders.iter().take(MAX_NAMED).map(holder).collect();
        let more = self.holders.len().saturating_sub(MAX_NAMED);
        held.extend((more > 0).then(|| format!("some by {more} more runs")));
        let external = self.external_gib;
        held.extend((external > 0).then(|| format!("{external} GiB by other programs, which nvidia-smi lists")));
        let contexts = if self.holders.len() < MAX_CONTEXTS as usize { "" } else { " and no MPS context" };
        let held = if held.is_empty() { String::new() } else { format!(", held: {}", held.join(", ")) };
        format!("GPU {index} ({model}) has {} GiB free{contexts}{held}", self.free_gib())
    }
}

/// The limit of a run with no `--memory`. Alone with its like, it needs none: CUDA refuses what the card lacks.
pub fn leftover_gib(shareable_gib: u32, external_gib: u32, others: impl Iterator<Item = Holder> + Clone) -> u32 {
    if others.clone().all(|other| other.booked_gib.is_none()) {
        return shareable_gib;
    }
    let taken_mib: u64 = others.map(|other| other.booked_gib.map_or(other.used_mib, |gib| u64::from(gib) * 1024)).sum();
    shareable_gib.saturating_sub(external_gib + (taken_mib / 1024) as u32).max(1)
}

/// Whether `--gpu` allows the GPU.
pub fn is_selected(selection: Option<&str>, gpu: &GpuInfo) -> bool {
    let names = |word: &str| match word.parse::<u32>() {
        Ok(index) if index < 256 => index == gpu.index,
        _ if word.to_lowercase().starts_with("gpu-") => gpu.uuid.to_lowercase().starts_with(&word.to_lowercase()),
        number => {
            (number.is_ok() || word.contains(char::is_alphabetic))
                && gpu_model::normalize(&gpu.model).contains(&gpu_model::normalize(word))
        }
    };
    selection.is_none_or(|words| words.split(',').map(str::trim).any(names))
}

#[derive(Debug, PartialEq)]
pub enum NoGpu {
    /// Waiting would not help.
    Never(String),
    NotNow(String),
}

/// The fullest GPU that has room for a size, which keeps others free for large runs. A run with no size gets the emptiest.
/// `awaited` says whether an earlier run waits for that GPU.
pub fn choose<'a>(
    cards: &'a [Card],
    selection: Option<&str>,
    size: Option<u32>,
    awaited: impl Fn(&GpuInfo) -> bool,
) -> Result<&'a Card, NoGpu> {
    let selected = || cards.iter().filter(|card| is_selected(selection, &card.info));
    let list =
        |describe: fn(&Card) -> String, cards: Vec<&Card>| Vec::from_iter(cards.into_iter().map(describe)).join("; ");
    let gib = size.unwrap_or(1);
    let Some(largest) = selected().map(|card| card.info.shareable_gib()).max() else {
        let all = list(|card| format!("{} ({})", card.info.index, card.info.model), cards.iter().collect());
        let asked = selection.unwrap_or_default();
        return Err(NoGpu::Never(format!(
            "--gpu or CUDA_VISIBLE_DEVICES is {asked:?}, which names none of the GPUs: {all}"
        )));
    };
    if largest < gib {
        return Err(NoGpu::Never(format!("no GPU can give {gib} GiB: lower --memory to {largest}Gi or less")));
    }
    let fitting = || selected().filter(|card| card.has_room(gib));
    let rank = |card: &&Card| if size.is_some() { i64::from(card.free_gib()) } else { -i64::from(card.free_gib()) };
    let state = || list(Card::describe, selected().collect());
    match fitting().filter(|card| !awaited(&card.info)).min_by_key(rank) {
        Some(card) => Ok(card),
        None if fitting().next().is_some() => Err(NoGpu::NotNow("an earlier run waits for the same GPU".into())),
        None if selected().all(|card| card.problem.is_some()) => Err(NoGpu::Never(state())),
        None => Err(NoGpu::NotNow(format!("no GPU has room for {gib} GiB. {}", state()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holder(booked_gib: Option<u32>, used_mib: u64) -> Holder {
        Holder { pid: 7, command: "python a.py".into(), booked_gib, used_mib }
    }

    /// Two cards of 15 GiB, with 5 and 10 free.
    fn cards() -> [Card; 2] {
        [(0, "NVIDIA A10", holder(Some(10), 0)), (1, "NVIDIA A100", holder(None, 4100))].map(
            |(index, model, holder)| {
                let info = GpuInfo {
                    index,
                    uuid: format!("GPU-a{index}"),
                    model: model.into(),
                    memory_mib: 16384,
                    ..GpuInfo::default()
                };
                Card { info, holders: vec![holder], ..Card::default() }
            },
        )
    }

    fn chosen(cards: &[Card], selection: Option<&str>, size: Option<u32>) -> Result<u32, NoGpu> {
        choose(cards, selection, size, |_| false).map(|card| card.info.index)
    }

    #[test]
    fn a_size_gets_the_fullest_gpu_with_room_and_no_size_the_emptiest() {
        assert_eq!([Some(5), Some(6), None].map(|size| chosen(&cards(), None, size)), [Ok(0), Ok(1), Ok(1)]);
        assert_eq!(choose(&cards(), None, Some(1), |gpu| gpu.index == 0).unwrap().info.index, 1);
    }

    #[test]
    fn a_gpu_is_named_by_index_uuid_or_model() {
        for selection in ["1", " 5, 1", "gpu-A1", "a100"] {
            assert_eq!(chosen(&cards(), Some(selection), Some(1)), Ok(1), "{selection}");
        }
        assert!(is_selected(Some("4090"), &GpuInfo { model: "NVIDIA GeForce RTX 4090".into(), ..GpuInfo::default() }));
        for selection in ["", "-1", "2", "H100", "GPU-b"] {
            assert!(matches!(chosen(&cards(), Some(selection), None), Err(NoGpu::Never(_))), "{selection}");
        }
    }

    #[test]
    fn only_a_run_that_could_fit_later_may_wait() {
        let mut cards = cards();
        let Err(NoGpu::NotNow(why)) = chosen(&cards, None, Some(11)) else { panic!() };
        assert!(why.contains("5 GiB free, held: 10 GiB by run 7 (python a.py)"), "{why}");
        assert!(matches!(chosen(&cards, None, Some(16)), Err(NoGpu::Never(why)) if why.contains("15Gi")));
        cards[0].problem = Some("MIG is on".into());
        assert!(matches!(chosen(&cards, Some("0"), None), Err(NoGpu::Never(why)) if why.contains("MIG")));
    }

    #[test]
    fn a_run_with_no_size_leaves_the_others_what_they_booked() {
        let leftover = |others: &[Holder]| leftover_gib(15, 2, others.iter().cloned());
        assert_eq!(leftover(&[holder(None, 9000)]), 15);
        assert_eq!(leftover(&[holder(Some(4), 0), holder(None, 3072)]), 6);
    }
}
