//! An amount of memory, as users write it: `8Gi`, `8G`, `1536Mi`, `1.5Gi`.

use std::{borrow::Cow, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const LARGEST: u64 = 16 << 40;
const UNITS: [(&str, u64); 8] = [
    ("Ki", 1 << 10),
    ("Mi", MIB),
    ("Gi", GIB),
    ("Ti", 1 << 40),
    ("k", 1_000),
    ("M", 1_000_000),
    ("G", 1_000_000_000),
    ("T", 1_000_000_000_000),
];
const ADVICE: &str = "must be a number above zero with a unit, at most 16Ti: write 8Gi, 1.5Gi, 1536Mi or 8G \
                      (not 8, 8GB, 8GiB or 8gi)";

/// A positive amount of memory. It keeps its spelling, and equals any other spelling of the same amount.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size {
    text: String,
    bytes: u64,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} {ADVICE}")]
pub struct BadSize(String);

impl Size {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Rounded up.
    pub fn mib(&self) -> u64 {
        self.bytes.div_ceil(MIB)
    }

    /// Rounded up.
    pub fn gib(&self) -> u32 {
        self.bytes.div_ceil(GIB) as u32
    }
}

fn parse_bytes(text: &str) -> Option<u64> {
    let (number, unit) = UNITS.iter().find_map(|(name, unit)| Some((text.strip_suffix(name)?, *unit)))?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    let digits = |part: &str, most| (1..=most).contains(&part.len()) && part.bytes().all(|b| b.is_ascii_digit());
    if !digits(whole, 12) || !digits(fraction, 9) {
        return None;
    }
    let scaled: u128 = format!("{whole}{fraction}").parse().ok()?;
    let bytes = (scaled * u128::from(unit)).div_ceil(10u128.pow(fraction.len() as u32));
    u64::try_from(bytes).ok().filter(|bytes| (1..=LARGEST).contains(bytes))
}

impl TryFrom<String> for Size {
    type Error = BadSize;

    fn try_from(text: String) -> Result<Self, BadSize> {
        match parse_bytes(&text) {
            Some(bytes) => Ok(Self { text, bytes }),
            None => Err(BadSize(text)),
        }
    }
}

impl FromStr for Size {
    type Err = BadSize;

    fn from_str(text: &str) -> Result<Self, BadSize> {
        text.to_owned().try_into()
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        size.text
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl PartialEq for Size {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Eq for Size {}

impl JsonSchema for Size {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    /// Integers pass the type check only so that a bare `8` reaches the rule, whose message gives the fix.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let units = UNITS.map(|(name, _)| name).join("|");
        let rule = format!(
            "type(self) == string && self.matches('^[0-9]{{1,12}}([.][0-9]{{1,9}})?({units})$') \
             && self.matches('[1-9]') && !quantity(self).isGreaterThan(quantity('16Ti'))"
        );
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "x-kubernetes-validations": [{"rule": rule, "message": ADVICE}],
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn sizes_round_up() {
        for (text, mib, gib) in [
            ("8Gi", 8192, 8),
            ("8G", 7630, 8),
            ("1536Mi", 1536, 2),
            ("1.5Gi", 1536, 2),
            ("1025Mi", 1025, 2),
            ("1k", 1, 1),
            ("16Ti", 16 << 20, 16 << 10),
        ] {
            let size: Size = text.parse().unwrap();
            assert_eq!((size.mib(), size.gib(), size.to_string()), (mib, gib, text.to_owned()));
        }
    }

    #[test]
    fn other_spellings_are_refused_with_the_cure() {
        for text in ["", "0", "0Gi", "0.0G", "8", "8GB", "8GiB", "8gi", "8m", "8 Gi", "-1Gi", ".5Gi", "1.Gi", "17Ti"] {
            let message = text.parse::<Size>().unwrap_err().to_string();
            assert!(message.contains("write 8Gi"), "{text}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn two_spellings_of_one_amount_are_equal(quarters in 1u64..60_000) {
            let in_gib: Size = format!("{}Gi", quarters as f64 / 4.0).parse().unwrap();
            let in_mib: Size = format!("{}Mi", quarters * 256).parse().unwrap();
            prop_assert_eq!(in_gib.mib(), quarters * 256);
            prop_assert_eq!(in_gib, in_mib);
        }

        #[test]
        fn whatever_is_accepted_is_in_range(text in "[0-9.+é]{0,24}(Ki|Ti|T|k|i)?") {
            if let Ok(size) = text.parse::<Size>() {
                prop_assert!((1..=16 << 10).contains(&size.gib()));
            }
        }
    }
}
