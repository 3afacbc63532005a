//! The device plugin API: [`registration`] tells the kubelet about each resource, and [`service`] answers its calls.

pub mod registration;
pub mod service;
