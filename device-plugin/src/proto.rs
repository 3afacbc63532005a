//! The gRPC APIs of the kubelet and the container runtime, generated from `proto/`, and how to connect to their sockets.

use std::{path::Path, time::Duration};

use tonic::transport::{Channel, Endpoint};

pub mod cri {
    tonic::include_proto!("runtime.v1");
}

pub mod device_plugin {
    tonic::include_proto!("v1beta1");
}

pub mod pod_resources {
    tonic::include_proto!("v1");
}

pub async fn connect(socket: &Path) -> Result<Channel, tonic::transport::Error> {
    Endpoint::from_shared(format!("unix://{}", socket.display()))?.timeout(Duration::from_secs(15)).connect().await
}
