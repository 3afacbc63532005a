//! Tasks that must run for as long as the plugin does.

use anyhow::Context;
use tokio::task::JoinSet;

pub type Tasks = JoinSet<anyhow::Result<()>>;

/// Wraps a task that returns no error of its own, so that its return becomes one.
pub async fn endless(name: &'static str, task: impl Future<Output = ()>) -> anyhow::Result<()> {
    task.await;
    anyhow::bail!("{name} stopped")
}

/// Waits until a task returns, which is always a failure.
pub async fn first_failure(tasks: &mut Tasks) -> anyhow::Result<()> {
    tasks.join_next().await.context("no task is running")??
}
