//! Gives commands to one GPU's MPS daemon, through NVIDIA's control program.

use std::{path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use gpushare_api::{names::PIPE_DIRECTORY_ENV, node::MAX_CONTEXTS};
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use crate::driver::{Driver, MPS_CONTROL};

const PATIENCE: Duration = Duration::from_secs(5);
/// With this many clients, a server is about to run out of contexts.
pub const CROWDED: u32 = MAX_CONTEXTS - 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub pid: u32,
    /// It refuses new clients until every old one has exited.
    pub in_fault: bool,
    pub clients: Vec<u32>,
}

#[derive(Debug, thiserror::Error)]
#[error("the MPS daemon is not running")]
pub struct NoDaemon;

pub struct Control {
    pub driver: Driver,
    pub daemon_dir: PathBuf,
}

impl Control {
    /// The daemon's server. It has none until a client comes.
    pub async fn server(&self) -> anyhow::Result<Option<Server>> {
        let Some(&pid) = pids(&self.run("get_server_list").await?).first() else { return Ok(None) };
        let in_fault = self.run(&format!("get_server_status {pid}")).await?.trim() == "FAULT";
        let clients = pids(&self.run(&format!("get_client_list {pid}")).await?);
        Ok(Some(Server { pid, in_fault, clients }))
    }

    /// Stops a client's work on the GPU. The process itself lives on. A suspended one never answers.
    pub async fn terminate(&self, client: u32) -> anyhow::Result<()> {
        let Some(&server) = pids(&self.run("get_server_list").await?).first() else { return Ok(()) };
        let answer = self.run(&format!("terminate_client {server} {client}")).await?;
        ensure!(answer.trim() == "0", "terminate_client answered {answer:?}");
        Ok(())
    }

    /// Takes the server off the GPU once it has no clients. The next client starts another.
    pub async fn stop_server(&self) -> anyhow::Result<()> {
        if let Some(server) = self.server().await? {
            self.run(&format!("shutdown_server {}", server.pid)).await?;
        }
        Ok(())
    }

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
        // A program that has no daemon leaves without reading, and says so on standard error.
        let _ = input.write_all(format!("{command}\n").as_bytes()).await;
        drop(input);
        let output = timeout(PATIENCE, child.wait_with_output())
            .await
            .with_context(|| format!("the MPS daemon did not answer {command}"))??;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(!complaint.contains("Cannot find MPS control daemon"), NoDaemon);
        ensure!(output.status.success(), "{command}: {}", complaint.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// The PIDs of an answer, one on each line. A refusal is a sentence, and gives none.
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
