//! A stand-in for NVIDIA's driver, so that the shipped programs run unchanged on a machine with no GPU.
//!
//! One daemon, the [`kernel`], knows the state of every card. The two libraries (the crates beside this one) and the
//! [`mps`] programs reach it through a [`connection`], with the messages of [`protocol`].

pub mod cards;
pub mod chips;
pub mod connection;
pub mod devices;
mod export;
pub mod install;
pub mod kernel;
pub mod mps;
pub mod protocol;
