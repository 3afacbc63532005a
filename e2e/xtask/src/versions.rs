//! The versions of Kubernetes and Helm that the local cluster can run.

use serde::{Deserialize, Deserializer, de::Error};

/// Oldest first. The last of each is the default.
const KUBERNETES: [&str; 5] = ["1.30.3", "1.31.4", "1.32.3", "1.33.4", "1.34.3"];
const HELM: [&str; 2] = ["3.19.0", "4.2.0"];

#[derive(clap::Args, Clone, Copy, Debug, Default, PartialEq)]
pub struct Versions {
    /// The version of Kubernetes, from 1.30 to 1.34 [default: the newest]
    #[arg(long, value_name = "VERSION", value_parser = |text: &str| find(&KUBERNETES, text))]
    kubernetes: Option<&'static str>,
    /// The version of Helm: 3 or 4 [default: 4]
    #[arg(long, value_name = "VERSION", value_parser = |text: &str| find(&HELM, text))]
    helm: Option<&'static str>,
}

impl Versions {
    pub fn kubernetes(self) -> &'static str {
        self.kubernetes.unwrap_or(KUBERNETES[KUBERNETES.len() - 1])
    }

    pub fn helm(self) -> &'static str {
        self.helm.unwrap_or(HELM[HELM.len() - 1])
    }

    /// These, with `other`'s in place of those that were not chosen.
    pub fn or(self, other: Self) -> Self {
        Self { kubernetes: self.kubernetes.or(other.kubernetes), helm: self.helm.or(other.helm) }
    }
}

/// From a scenario's `cluster` mark, which writes them as the flags do.
impl<'de> Deserialize<'de> for Versions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Written {
            kubernetes: Option<String>,
            helm: Option<String>,
        }
        let Written { kubernetes, helm } = Written::deserialize(deserializer)?;
        let pin =
            |known, text: Option<String>| text.map(|text| find(known, &text).map_err(D::Error::custom)).transpose();
        Ok(Self { kubernetes: pin(&KUBERNETES, kubernetes)?, helm: pin(&HELM, helm)? })
    }
}

/// The newest of `known` that starts with the numbers of `text`.
fn find(known: &[&'static str], text: &str) -> Result<&'static str, String> {
    let start = format!("{}.", text.trim_start_matches('v'));
    let found = known.iter().rfind(|version| format!("{version}.").starts_with(&start));
    found.copied().ok_or_else(|| format!("the local cluster has only {}", known.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_found_by_whole_numbers() {
        assert_eq!(["1.30", "v1.30", "1.30.3"].map(|text| find(&KUBERNETES, text)), [const { Ok("1.30.3") }; 3]);
        assert_eq!(find(&HELM, "3"), Ok("3.19.0"));
        for text in ["1.3", "1.29", "1.30.1", "", "latest"] {
            assert!(find(&KUBERNETES, text).unwrap_err().contains("1.30.3, "), "{text}");
        }
    }

    #[test]
    fn the_oldest_kubernetes_is_the_oldest_that_the_chart_accepts() {
        let (minor, _) = KUBERNETES[0].rsplit_once('.').unwrap();
        assert!(include_str!("../../../charts/gpushare/Chart.yaml").contains(&format!("\">={minor}.0-0\"")));
    }
}
