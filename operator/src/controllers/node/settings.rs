//! The node controller's settings. The chart passes its values as these flags.

use std::str::FromStr;

#[derive(Clone, Debug, clap::Args)]
pub struct NodeSettings {
    /// How many nodes may lack a working keeper through its replacement: a number, or a percentage of the GPU nodes.
    #[arg(long, default_value = "10%")]
    pub max_unavailable: Budget,
    /// Whether the pods of a GPU that stays failed are evicted.
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub eviction: bool,
    /// How long a GPU must have been failed before that.
    #[arg(long, default_value_t = 30)]
    pub evict_after_seconds: u64,
    /// Nothing is evicted while several GPUs, and more than this percentage of all, are failed.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u8).range(..=100))]
    pub max_failed_percent: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    Nodes(usize),
    Percent(usize),
}

impl Budget {
    /// Rounds up, as a DaemonSet does.
    pub fn of(self, nodes: usize) -> usize {
        match self {
            Self::Nodes(count) => count,
            Self::Percent(percent) => (nodes * percent).div_ceil(100),
        }
    }
}

impl FromStr for Budget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.trim_end_matches('%').parse(), text.ends_with('%')) {
            (Ok(count @ 1..), false) => Ok(Self::Nodes(count)),
            (Ok(percent @ 1..=100), true) => Ok(Self::Percent(percent)),
            _ => Err("give a number of nodes from 1, or a percentage from 1% to 100%"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_never_less_than_one_node() {
        let of = |text: &str, nodes| text.parse::<Budget>().ok().map(|budget| budget.of(nodes));
        assert_eq!([of("10%", 3), of("10%", 11), of("2", 100)], [Some(1), Some(2), Some(2)]);
        assert_eq!(["0", "0%", "101%", "some"].map(|text| of(text, 3)), [None; 4]);
    }
}
