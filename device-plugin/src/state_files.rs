//! Keeps the plugin's lock and the spawn safety files in the node's state folder, and restores them if it is emptied.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::Context;
use gpushare_node::spawn_safe;
use tokio::{task::block_in_place, time::sleep};
use tracing::warn;

use crate::config::Config;

/// Between two looks at the folder.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// One attempt can fail because the folder is still being emptied. If all do, the folder itself is gone, and only a new
/// container can mount it again.
const ATTEMPTS: u32 = 5;
const PROGRAM: &str = "plugin";

pub struct StateFiles {
    config: Config,
    lock: File,
    /// The folder that share containers mount.
    pub spawn_safe: PathBuf,
    spawn_safe_files: Vec<PathBuf>,
}

impl StateFiles {
    /// Waits until no other plugin runs on the node.
    pub fn create(config: &Config) -> anyhow::Result<Self> {
        let lock = config.state_dir.lock(PROGRAM).context("taking the node's plugin lock")?;
        let spawn_safe = install(config)?;
        let spawn_safe_files = spawn_safe::installed_files(&spawn_safe)?;
        Ok(Self { config: config.clone(), lock, spawn_safe, spawn_safe_files })
    }

    pub async fn keep(mut self) -> anyhow::Result<()> {
        let mut failures = 0;
        loop {
            sleep(CHECK_INTERVAL).await;
            match block_in_place(|| self.restore()) {
                Ok(()) => failures = 0,
                Err(_) if failures + 1 < ATTEMPTS => failures += 1,
                Err(error) => return Err(error),
            }
        }
    }

    fn restore(&mut self) -> anyhow::Result<()> {
        let state_dir = &self.config.state_dir;
        let locked = self.lock.metadata()?.ino();
        if !fs::metadata(state_dir.path.join(format!("{PROGRAM}.lock"))).is_ok_and(|file| file.ino() == locked) {
            warn!("{} was emptied: restoring the plugin's files", state_dir.path.display());
            self.lock = state_dir.lock(PROGRAM).context("taking the node's plugin lock again")?;
        }
        if !self.spawn_safe_files.iter().all(|file| file.exists()) {
            install(&self.config)?;
        }
        Ok(())
    }
}

fn install(config: &Config) -> anyhow::Result<PathBuf> {
    spawn_safe::install(&config.spawn_safe_dir, &config.state_dir.spawn_safe_dir())
        .with_context(|| format!("copying {} to the node", config.spawn_safe_dir.display()))
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn an_emptied_folder_gets_its_lock_and_its_files_back() {
        let (image, state) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(image.path().join("library.so"), "code").unwrap();
        let (image_path, state_path) = (image.path().to_str().unwrap(), state.path().to_str().unwrap());
        let flags = ["plugin", "--node-name=n", "--spawn-safe-dir", image_path, "--state-dir", state_path];
        let config = Config::from_arg_matches(&Config::augment_args(Command::new("")).get_matches_from(flags)).unwrap();
        let mut files = StateFiles::create(&config).unwrap();

        fs::remove_dir_all(state.path()).unwrap();
        // The container runtime creates a missing mount source as an empty folder.
        fs::create_dir_all(&files.spawn_safe).unwrap();
        files.restore().unwrap();
        assert_eq!(fs::read_to_string(files.spawn_safe.join("library.so")).unwrap(), "code");
        assert!(File::open(state.path().join("plugin.lock")).unwrap().try_lock().is_err());
    }
}
