//! The HTTPS side of admission. It answers the API server's AdmissionReviews with patches, warnings and refusals.
//!
//! `server` accepts TLS connections, and `routes` answers each review by calling [`crate::admission`] with the share
//! and LimitRanges from `namespace_cache`, and the nodes' `offered_resources`. `rotation` renews the serving
//! `certificate`, and publishes its CA in the webhook configurations' `ca_bundle`.

mod ca_bundle;
mod certificate;
mod namespace_cache;
mod offered_resources;
mod rotation;
mod routes;
mod server;

pub use self::{
    namespace_cache::NamespaceCache,
    offered_resources::OfferedResources,
    rotation::CertificateRotation,
    routes::{Reviewer, routes},
    server::TlsServer,
};
