//! Sends commands to one GPU's MPS daemon, by running `nvidia-cuda-mps-control`, and parses its answers.

use std::{path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use gpushare_api::names::PIPE_DIRECTORY_ENV;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::{
    driver::{Driver, MPS_CONTROL},
    running_time::timeout,
};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct MpsServer {
    pub pid: u32,
    /// It refuses new clients until every old one has exited.
    pub in_fault: bool,
    pub clients: Vec<u32>,
}

#[derive(Debug, thiserror::Error)]
#[error("the MPS daemon is not running")]
pub struct NoDaemon;

/// Each method fails with [`NoDaemon`] if the daemon is not running.
#[async_trait]
pub trait MpsControl: Send + Sync {
    /// The daemon's server. It has none until a client connects.
    async fn server(&self) -> anyhow::Result<Option<MpsServer>>;
    /// Stops a client's work on the GPU, without killing the process. For a suspended client it gets no answer.
    async fn terminate_client(&self, pid: u32) -> anyhow::Result<()>;
    /// Has the server exit once it has no clients. The next client starts another.
    async fn shutdown_server(&self) -> anyhow::Result<()>;
}

/// NVIDIA's control program.
pub struct ControlProgram {
    pub driver: Driver,
    pub daemon_dir: PathBuf,
}

#[async_trait]
impl MpsControl for ControlProgram {
    async fn server(&self) -> anyhow::Result<Option<MpsServer>> {
        let Some(&pid) = pids(&self.run("get_server_list").await?).first() else { return Ok(None) };
        let in_fault = self.run(&format!("get_server_status {pid}")).await?.trim() == "FAULT";
        let clients = pids(&self.run(&format!("get_client_list {pid}")).await?);
        Ok(Some(MpsServer { pid, in_fault, clients }))
    }

    async fn terminate_client(&self, client: u32) -> anyhow::Result<()> {
        let Some(&server) = pids(&self.run("get_server_list").await?).first() else { return Ok(()) };
        let answer = self.run(&format!("terminate_client {server} {client}")).await?;
        ensure!(answer.trim() == "0", "terminate_client answered {answer:?}");
        Ok(())
    }

    async fn shutdown_server(&self) -> anyhow::Result<()> {
        if let Some(server) = self.server().await? {
            self.run(&format!("shutdown_server {}", server.pid)).await?;
        }
        Ok(())
    }
}

impl ControlProgram {
    async fn run(&self, command: &str) -> anyhow::Result<String> {
        let mut child = Command::from(self.driver.command(MPS_CONTROL))
            .env(PIPE_DIRECTORY_ENV, &self.daemon_dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("starting {MPS_CONTROL}"))?;
        let mut input = child.stdin.take().context("no standard input")?;
        // Without a daemon the program exits before reading, and says so on standard error.
        let _ = input.write_all(format!("{command}\n").as_bytes()).await;
        drop(input);
        let output = timeout(COMMAND_TIMEOUT, child.wait_with_output())
            .await
            .with_context(|| format!("the MPS daemon did not answer {command}"))??;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(!stderr.contains("Cannot find MPS control daemon"), NoDaemon);
        ensure!(output.status.success(), "{command}: {}", stderr.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// The PIDs in an answer, which has one on each line. An error message, such as "Server 12 not found", gives none.
fn pids(answer: &str) -> Vec<u32> {
    answer.lines().filter_map(|line| line.trim().parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_whole_lines_are_pids(listed: Vec<u32>, missing: u32) {
            let answer: String = listed.iter().map(|pid| format!("{pid}\n")).collect();
            prop_assert_eq!(pids(&format!("{answer}Server {missing} not found\n")), listed);
        }
    }
}
