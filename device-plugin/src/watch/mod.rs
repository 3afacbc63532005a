//! Fills in the state from the API server and the kubelet: the [`node`]'s labels, and the allocations of its [`pods`].

pub mod node;
pub mod pods;
