//! Reads and writes the webhooks' `caBundle`: each replica's CAs, under a line that names its pod. PEM parsers skip
//! such lines.

use std::{collections::BTreeMap, fmt};

const HEADING: &str = "# gpushare pod ";

/// PEM text by pod name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CaBundle(pub BTreeMap<String, String>);

impl CaBundle {
    /// Merges the bundles in `texts`. If several name a pod, the first one counts.
    pub fn read<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut bundle = Self::default();
        let parts = texts.into_iter().flat_map(|text| text.split(HEADING).skip(1));
        for (pod, pem) in parts.filter_map(|part| part.split_once('\n')) {
            bundle.0.entry(pod.into()).or_insert_with(|| pem.into());
        }
        bundle
    }
}

impl fmt::Display for CaBundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(pod, pem)| write!(f, "{HEADING}{pod}\n{pem}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_bundle_reads_back_beside_an_empty_one_and_foreign_text(
            pods in btree_map("[a-z0-9-]{1,20}", "([-A-Za-z0-9+/= ]{1,64}\n){1,4}", 0..4),
            foreign in "[-A-Z \n]{0,40}",
        ) {
            let bundle = CaBundle(pods);
            prop_assert_eq!(CaBundle::read(["", &format!("{foreign}{bundle}")]), bundle);
        }
    }
}
