//! `cargo xtask soak`: the long random test of `e2e/soak`.

use anyhow::Result;

use crate::{cluster, workspace::Workspace};

#[derive(clap::Args)]
pub struct Options {
    /// How long the disruptions last; the checks between rounds take extra time
    #[arg(long, default_value_t = 20.0)]
    minutes: f64,
    /// Decides what is done, and in which order
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Use optimised programs
    #[arg(long)]
    pub release: bool,
}

impl Options {
    pub fn cluster(&self, workspace: &Workspace) -> Result<cluster::Options> {
        let (python, tests) = (workspace.python_tools()?.join("python"), workspace.root.join("e2e/soak"));
        let (minutes, seed) = (format!("--minutes={}", self.minutes), format!("--seed={}", self.seed));
        let command = [&*python.to_string_lossy(), "-um", "pytest", "-s", &tests.to_string_lossy(), &minutes, &seed]
            .map(String::from);
        Ok(cluster::Options { gpus: Some("2x24".into()), command: command.into(), ..Default::default() })
    }
}
