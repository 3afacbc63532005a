//! What the command line names: `POD`, `KIND/NAME` or `KIND NAME`, with a kind spelt in any of kubectl's ways.

use anyhow::{Result, anyhow, ensure};

use crate::cluster;

/// Each built-in kind with its short name.
pub const KINDS: [(&str, &str); 7] = [
    ("Pod", "po"),
    ("Deployment", "deploy"),
    ("StatefulSet", "sts"),
    ("DaemonSet", "ds"),
    ("ReplicaSet", "rs"),
    ("Job", "job"),
    ("CronJob", "cj"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// One of [`KINDS`], or a custom kind as it was typed.
    pub kind: String,
    pub name: String,
}

/// Whether `typed` is the kind, in the singular or the plural.
fn spells(typed: &str, kind: &str) -> bool {
    let (typed, kind) = (typed.to_lowercase(), kind.to_lowercase());
    typed.strip_prefix(&kind).is_some_and(|ending| ["", "s", "es"].contains(&ending))
}

/// A kind may be followed by its group, as `kubectl get -o name` prints it: `deployment.apps`.
fn without_group(typed: &str) -> &str {
    typed.split('.').next().unwrap_or(typed)
}

pub fn built_in_kind(typed: &str) -> Option<&'static str> {
    let typed = without_group(typed);
    KINDS.iter().find(|(kind, short)| spells(typed, kind) || typed.eq_ignore_ascii_case(short)).map(|(kind, _)| *kind)
}

impl Target {
    pub fn parse(first: &str, second: Option<&str>) -> Result<Self> {
        let (kind, name) = match (first.split_once('/'), second) {
            (Some(both), second) => {
                ensure!(second.is_none(), "name one object: write KIND/NAME or KIND NAME");
                both
            }
            (None, Some(name)) => (first, name),
            (None, None) => ("pod", first),
        };
        let name = cluster::name(name).map_err(|why| anyhow!("{name:?} is not a name: {why}"))?;
        let is_word = |word: &&str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric());
        let kind = built_in_kind(kind).or(Some(without_group(kind)).filter(is_word));
        Ok(Self { kind: kind.ok_or_else(|| anyhow!("write a kind such as deploy, sts, job or pod"))?.into(), name })
    }

    pub fn is_pod(&self) -> bool {
        self.kind == "Pod"
    }

    pub fn is(&self, kind: &str, name: Option<&str>) -> bool {
        name == Some(&self.name) && spells(&self.kind, kind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Target> {
        let mut words = line.split(' ');
        Target::parse(words.next().unwrap(), words.next())
    }

    #[test]
    fn kubectls_spellings_are_understood() {
        for (lines, kind) in [
            (&["web", "pod/web", "pods/web", "po web"][..], "Pod"),
            (&["deploy/web", "deployment web", "Deployments/web", "deployment.apps/web"], "Deployment"),
            (&["sts/web", "statefulsets.v1.apps web"], "StatefulSet"),
            (&["cj/web", "cronjob.batch/web"], "CronJob"),
            (&["raycluster/web", "rayclusters.ray.io web"], "RayCluster"),
        ] {
            for line in lines {
                let target = parse(line).unwrap();
                assert!(target.is(kind, Some("web")) && !target.is("Job", Some("web")), "{line}");
            }
        }
        for line in ["deploy/", "/web", "deploy/a/b", "deploy/a b", "Web", "de?ploy/web"] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
