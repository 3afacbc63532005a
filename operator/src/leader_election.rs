//! Elects the one replica that runs the controllers, with `kube-lease-manager` on a Lease of our own namespace.
//!
//! The Lease's name, identity and duration are the same in every release, so replicas of two releases elect one leader.

use std::time::Duration;

use anyhow::Context;
use kube::{Client, Config};
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

/// How long the others wait for a leader that has stopped renewing.
const LEASE_DURATION: Duration = Duration::from_secs(15);
/// How often the leader renews the Lease, and how often the others read it.
const RETRY_PERIOD: Duration = Duration::from_secs(2);
/// Well within [`LEASE_DURATION`], so that a leader that cannot reach the API server stops before another starts.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct LeaderElection {
    client: Client,
    lease: String,
    identity: String,
    /// The manager with which the Lease was last won.
    manager: Option<LeaseManager>,
}

impl LeaderElection {
    /// `identity` is the pod's name, so that a restarted container takes its Lease back at once.
    pub fn new(mut config: Config, lease: &str, identity: &str) -> anyhow::Result<Self> {
        let limit = Some(REQUEST_TIMEOUT);
        (config.connect_timeout, config.read_timeout, config.write_timeout) = (limit, limit, limit);
        config.default_retry = false;
        let client = Client::try_from(config).context("set up the client for leader election")?;
        Ok(Self { client, lease: lease.into(), identity: identity.into(), manager: None })
    }

    /// Waits to become the leader, then runs `work` until the Lease is lost or cannot be renewed.
    pub async fn lead(&mut self, work: impl Future<Output = ()>) {
        // A leader that may read the Lease but not renew it would otherwise win and lose it without a pause.
        if self.manager.is_some() {
            sleep(RETRY_PERIOD).await;
        }
        let manager = self.acquire().await;
        let manager = self.manager.insert(manager);
        info!("leading, by the lease {}", self.lease);
        tokio::select! {
            biased;
            change = manager.changed() => match change {
                Ok(_) => warn!("lost the lease {}", self.lease),
                Err(error) => warn!(%error, "cannot renew the lease {}", self.lease),
            },
            () = work => {}
        }
    }

    /// Lets another replica take over at once. Call it after the work has stopped.
    pub async fn release(&self) {
        if let Some(manager) = &self.manager
            && !matches!(timeout(RETRY_PERIOD, manager.release()).await, Ok(Ok(())))
        {
            info!("leaving the lease {} to expire", self.lease);
        }
    }

    /// A manager that finds the Lease held sleeps until it would expire, and so misses an early release. Each attempt
    /// therefore uses a new manager, which reads the Lease again.
    async fn acquire(&self) -> LeaseManager {
        loop {
            match self.try_acquire().await {
                Ok(Some(manager)) => return manager,
                Ok(None) => {}
                Err(error) => {
                    warn!(%error, "cannot acquire the lease {}", self.lease);
                    sleep(RETRY_PERIOD).await;
                }
            }
        }
    }

    async fn try_acquire(&self) -> kube_lease_manager::Result<Option<LeaseManager>> {
        let builder = LeaseManagerBuilder::new(self.client.clone(), &self.lease)
            .with_namespace(self.client.default_namespace())
            .with_identity(&self.identity)
            .with_field_manager(&self.identity)
            .with_duration(LEASE_DURATION.as_secs())
            .with_grace((LEASE_DURATION - RETRY_PERIOD).as_secs());
        let manager = builder.build().await?;
        let is_leader = timeout(RETRY_PERIOD, manager.changed()).await.unwrap_or(Ok(false))?;
        Ok(is_leader.then_some(manager))
    }
}
