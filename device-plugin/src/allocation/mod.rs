//! The answers to the kubelet's calls, as pure functions.
//!
//! - `device_list` answers `ListAndWatch`, with the IDs of `device_ids`.
//! - [`choose`] answers `GetPreferredAllocation`: which of the `candidates` a container gets.
//! - `response` answers `Allocate`: the container's variables, mounts and device nodes.
//! - `compute_limit` works out which compute limit the container ends up with.

pub(crate) mod candidates;
pub mod choose;
pub(crate) mod compute_limit;
pub(crate) mod device_ids;
pub(crate) mod device_list;
pub(crate) mod response;
