//! The compute capability and the number of multiprocessors of each model.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ChipSpec {
    pub compute_capability: (i32, i32),
    pub multiprocessors: u32,
}

const H100: ChipSpec = ChipSpec { compute_capability: (9, 0), multiprocessors: 132 };

/// The words of a model's name, its compute capability and its multiprocessors. The first match counts.
const MODELS: [(&[&str], (i32, i32), u32); 13] = [
    (&["V100"], (7, 0), 80),
    (&["T4"], (7, 5), 40),
    (&["A30"], (8, 0), 56),
    (&["A100"], (8, 0), 108),
    (&["A10"], (8, 6), 72),
    (&["A10G"], (8, 6), 80),
    (&["L4"], (8, 9), 58),
    (&["L40"], (8, 9), 142),
    (&["L40S"], (8, 9), 142),
    (&["H100", "PCIE"], (9, 0), 114),
    (&["H100"], (9, 0), 132),
    (&["H200"], (9, 0), 132),
    (&["B200"], (10, 0), 148),
];

impl ChipSpec {
    /// A model that is not listed has the chip of an H100, on which the real driver was measured.
    pub fn of(model: &str) -> Self {
        let model = model.to_uppercase();
        let has = |word: &&str| model.split(|c: char| !c.is_alphanumeric()).any(|own| own == *word);
        let found = MODELS.into_iter().find(|(words, ..)| words.iter().all(has));
        found.map_or(H100, |(_, compute_capability, multiprocessors)| Self { compute_capability, multiprocessors })
    }

    pub fn cuda_cores(&self) -> u32 {
        self.multiprocessors * if self.compute_capability <= (8, 0) { 64 } else { 128 }
    }

    /// MPS hands out multiprocessors in pairs, rounded down. An H100 gives no process fewer than 8.
    pub fn multiprocessors_under(&self, percentage: f64) -> u32 {
        let fewest = if self.compute_capability >= (9, 0) { 8 } else { 2 };
        ((f64::from(self.multiprocessors / 2) * percentage / 100.0) as u32 * 2).max(fewest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_found_by_whole_words() {
        let models = ["A10", "A100-SXM4-80GB", "H100 80GB HBM3", "H100 PCIe", "H100-PCIe", "B200", "Simulated GPU"];
        assert_eq!(models.map(|model| ChipSpec::of(model).multiprocessors), [72, 108, 132, 114, 114, 148, 132]);
    }
}
