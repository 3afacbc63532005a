//! The cards of a node, from a description such as `2x16:A10,80:H100`.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::chips::ChipSpec;

pub const DRIVER_VERSION: &str = "580.178.04";
pub const CUDA_VERSION: i32 = 13000;
const MAX_CARDS: usize = 16;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CardSpec {
    pub name: String,
    pub uuid: [u8; 16],
    pub minor: usize,
    pub bytes: u64,
    pub chip: ChipSpec,
}

impl CardSpec {
    /// The UUID as NVML writes it.
    pub fn uuid_text(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid));
        format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }
}

/// Takes two cards with their indexes. SXM cards of one model all reach each other, and NVL cards are bridged in pairs:
/// 0 with 1, 2 with 3.
pub fn has_nvlink((first_index, first): (usize, &CardSpec), (second_index, second): (usize, &CardSpec)) -> bool {
    let is_bridged = first.name.contains("NVL") && first_index / 2 == second_index / 2;
    first.name == second.name && (first.name.contains("SXM") || is_bridged)
}

/// Reads `[COUNTx]GIB[:MODEL],...`. The same host always gets the same UUIDs.
pub fn parse(description: &str, host: &str) -> Result<Vec<CardSpec>> {
    let mut kinds = Vec::new();
    for part in description.split(',') {
        let (count, gib, model) = parse_part(part.trim()).with_context(|| {
            format!("{part:?} is not [COUNTx]GIB[:MODEL]; write 16, 4x16, 24,48 or 2x16:A10,80:H100")
        })?;
        ensure!(kinds.len() + usize::from(count) <= MAX_CARDS, "a node has at most {MAX_CARDS} GPUs");
        kinds.extend(std::iter::repeat_n((gib, model), count.into()));
    }
    let cards = kinds.iter().enumerate().map(|(index, &(gib, model))| CardSpec {
        name: format!("NVIDIA {model}"),
        uuid: uuid(host, index),
        // On real nodes too, a card's device node need not carry its index.
        minor: (index + 1) % kinds.len(),
        bytes: u64::from(gib) << 30,
        chip: ChipSpec::of(model),
    });
    Ok(cards.collect())
}

fn parse_part(part: &str) -> Option<(u16, u16, &str)> {
    let (size, model) = part.split_once(':').unwrap_or((part, "Simulated GPU"));
    let (count, gib) = size.split_once(['x', 'X']).unwrap_or(("1", size));
    let positive = |text: &str| text.parse().ok().filter(|&number| number > 0);
    (!model.is_empty()).then_some((positive(count)?, positive(gib)?, model))
}

fn uuid(host: &str, index: usize) -> [u8; 16] {
    let half = |half: u8| {
        let mut hasher = DefaultHasher::new();
        (host, index, half).hash(&mut hasher);
        u128::from(hasher.finish())
    };
    (half(0) << 64 | half(1)).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_sizes_and_models_are_read() {
        let cards = parse("2x16:A10,80:H100", "node").unwrap();
        let seen: Vec<_> = cards.iter().map(|card| (card.name.as_str(), card.bytes >> 30, card.minor)).collect();
        assert_eq!(seen, [("NVIDIA A10", 16, 1), ("NVIDIA A10", 16, 2), ("NVIDIA H100", 80, 0)]);
    }

    #[test]
    fn uuids_are_stable_and_differ_by_host_and_card() {
        let (here, there) = (parse("2x16", "here").unwrap(), parse("2x16", "there").unwrap());
        assert_eq!(here, parse("16,16", "here").unwrap());
        assert_ne!(here[0].uuid, here[1].uuid);
        assert_ne!(here[0].uuid, there[0].uuid);
    }

    #[test]
    fn bad_descriptions_are_refused() {
        for description in ["", "0", "0x16", "x16", "16Gi", "16:", "16,", "17x16"] {
            assert!(parse(description, "node").is_err(), "{description:?}");
        }
    }
}
