//! Asks pytest which clusters its tests need.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    cluster::Options,
    shell::{Run, cmd},
    versions::Versions,
};

/// Tests that run in one cluster, as `harness/grouping.py` writes them.
#[derive(Deserialize)]
pub struct Group {
    gpus: String,
    values: BTreeMap<String, Value>,
    install: bool,
    #[serde(flatten)]
    pub versions: Versions,
    pub tests: Vec<String>,
}

/// The groups of the tests under `folder` whose names hold one of the `filters`; with no filter, of all.
pub fn groups(python: &Path, folder: &str, filters: &[String]) -> Result<Vec<Group>> {
    let plan = tempfile::NamedTempFile::new()?;
    cmd!(python, "-m", "pytest", "--collect-only", "-q", folder).env("GPUSHARE_WRITE_PLAN", plan.path()).read()?;
    let mut groups: Vec<Group> = serde_json::from_reader(plan)?;
    for group in &mut groups {
        group.tests.retain(|test| selects(filters, test));
    }
    groups.retain(|group| !group.tests.is_empty());
    Ok(groups)
}

pub fn selects(filters: &[String], name: &str) -> bool {
    filters.is_empty() || filters.iter().any(|filter| name.contains(filter))
}

impl Group {
    pub fn name(&self) -> String {
        let mut files: Vec<_> =
            self.tests.iter().filter_map(|test| test.split("::").next()?.rsplit('/').next()).collect();
        files.dedup();
        format!("{} (GPUs: {})", files.join(", "), self.gpus)
    }

    /// The cluster, with the command that runs the tests in it.
    pub fn cluster(&self, python: &Path, pytest_flags: &[String]) -> Options {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let pytest = [&python.to_string_lossy(), "-u", "-m", "pytest", "-v", "--durations=5", "-pno:cacheprovider"];
        Options {
            gpus: Some(self.gpus.clone()),
            set: self.values.iter().map(|(key, value)| format!("{key}={}", text(value))).collect(),
            no_install: !self.install,
            command: [&pytest.map(String::from), pytest_flags, &self.tests].concat(),
            ..Options::default()
        }
    }
}
