//! Kubernetes quantities as numbers, exact enough to compare.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

const SUFFIXES: [(&str, f64); 15] = [
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
    ("Ei", (1u64 << 60) as f64),
    ("n", 1e-9),
    ("u", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];

/// The amount of `resource` in a list of requests or limits, in thousandths.
pub fn millis(list: Option<&BTreeMap<String, Quantity>>, resource: &str) -> Option<u64> {
    parse_millis(&list?.get(resource)?.0)
}

/// A quantity, in thousandths.
pub fn parse_millis(text: &str) -> Option<u64> {
    let suffixed = SUFFIXES.iter().find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, *unit)));
    let (number, unit) = suffixed.unwrap_or((text, 1.0));
    Some((number.parse::<f64>().ok()? * unit * 1e3).round() as u64)
}

/// The shortest exact spelling of an amount in thousandths.
pub fn spell(millis: u64) -> String {
    const MEBI: u64 = 1000 << 20;
    match millis {
        1.. if millis.is_multiple_of(MEBI) => format!("{}Mi", millis / MEBI),
        _ if millis.is_multiple_of(1000) => (millis / 1000).to_string(),
        _ => format!("{millis}m"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn read(text: &str) -> Option<u64> {
        millis(Some(&BTreeMap::from([("r".into(), Quantity(text.into()))])), "r")
    }

    #[test]
    fn every_spelling_is_read() {
        for (text, amount) in [("0.1", 100), ("100m", 100), ("1k", 1_000_000), ("1e3", 1_000_000), ("1.5Ki", 1_536_000)]
        {
            assert_eq!(read(text), Some(amount), "{text}");
        }
        assert_eq!(read("8GB"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_spelt_reads_back(number in 0u64..100_000, unit in prop::sample::select(&[1, 1000, 1000 << 20])) {
            prop_assert_eq!(read(&spell(number * unit)), Some(number * unit));
        }
    }
}
