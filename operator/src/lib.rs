//! Everything that decides for the cluster. Decisions are pure functions over plain data; I/O stays at the edge.
//!
//! - [`serve`] runs [`admission`] behind the [`webhook`], and [`status`] and [`upkeep`] on what is [`observed`].
//! - [`placement`] runs beside a second kube-scheduler.
//! - [`clean_up`] follows an uninstall.
//!
//! [`watch`], [`lease`], [`metrics`] and [`process`] are the plumbing that the subcommands share.

#![forbid(unsafe_code)]

pub mod admission;
pub mod clean_up;
pub mod lease;
pub mod metrics;
pub mod observed;
pub mod placement;
pub mod process;
mod quantity;
pub mod serve;
pub mod status;
pub mod upkeep;
pub mod watch;
pub mod webhook;
mod write;

/// The name of the operator's Deployment, Service, Lease and webhook configurations, and its field manager.
const OPERATOR: &str = "gpushare-operator";
