//! From the kubelet's requests to GPUs, limits and mounts. Nothing here does I/O.

pub mod choose;
pub(crate) mod compute_limit;
pub(crate) mod grant;
pub(crate) mod ids;
pub(crate) mod limits;
pub(crate) mod offer;
