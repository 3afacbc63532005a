//! Runs one machine's GPUs, and knows nothing of Kubernetes.
//!
//! A front end, such as the device plugin, supplies the [`allocation`]s on each GPU and a function that finds a
//! process's owner. It gets back each GPU's status, events, and the variables with which a process joins MPS.
//!
//! In the order in which a front end uses them:
//!
//! 1. [`driver`] finds the NVIDIA driver, and [`nvml`] reads each [`gpu`].
//! 2. [`monitor`] runs one task for each GPU. It enforces each container's memory limit, recovers from faults and
//!    tracks health.
//! 3. The [`keeper`] is a separate process, which runs the MPS daemons that the monitors ask for.
//! 4. [`client_env`] and [`spawn_safe`] give a process its limits and files, from the [`state_dir`].
//! 5. [`monitor::StartGate`] delays a container's start until its GPU is healthy and has room. Later, each process
//!    asks on the [`start_socket`] before it starts CUDA.
//! 6. Each process reports its [`activity`], which gives its busy time and decides who may burst.
//!
//! The monitor reaches the machine only through the traits of [`nvml`], [`mps`], [`process`], [`pipe_dirs`],
//! [`health_check`] and [`keeper::client`]. Its tests replace them with fakes.

#![deny(unsafe_code)]

pub mod activity;
pub mod allocation;
pub mod client_env;
mod client_socket;
pub mod driver;
#[cfg(test)]
mod fixtures;
pub mod gpu;
pub mod health_check;
pub mod keeper;
pub mod libcuda;
pub mod monitor;
pub mod mps;
pub mod nvml;
pub mod pipe_dirs;
pub mod process;
mod running_time;
mod selinux;
pub mod spawn_safe;
pub mod start_socket;
pub mod state_dir;
