//! etcd, the API server, the controller manager and the scheduler, and the credentials for all who talk to them.

use std::{fs, net::TcpStream, process::Command};

use anyhow::Result;
use serde_json::json;

use super::{
    config::{SHARED_DIR, node_name},
    network, service,
};
use crate::{
    kit::KIT_DIR,
    shell::{Run, cmd, write},
};

pub const MAX_NODES: u8 = 4;

pub fn kubeconfig(user: &str) -> String {
    format!("{SHARED_DIR}/{user}.kubeconfig")
}

pub fn kubectl() -> Command {
    cmd!(format!("{KIT_DIR}/bin/kubectl"))
}

pub fn write_credentials() -> Result<()> {
    let certificate = |name: &str| {
        let mut openssl =
            cmd!("openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256");
        openssl.current_dir(SHARED_DIR).args(["-config", "/dev/null", "-days", "365", "-subj", &format!("/CN={name}")]);
        openssl.args(["-keyout", &format!("{name}.key"), "-out", &format!("{name}.crt")]);
        openssl
    };
    certificate("ca")
        .args(["-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=critical,keyCertSign"])
        .read()?;
    let names = format!("subjectAltName=IP:{},DNS:kubernetes.default.svc", network::API_SERVER);
    certificate("server").args(["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", &names]).read()?;

    let masters =
        ["admin", "kube-controller-manager", "kube-scheduler"].map(|name| (name.into(), name.into(), "system:masters"));
    let nodes =
        (1..=MAX_NODES).map(node_name).map(|name| (name.clone(), format!("system:node:{name}"), "system:nodes"));
    let mut tokens = String::new();
    for (name, user, group) in masters.into_iter().chain(nodes) {
        let token = fs::read_to_string("/proc/sys/kernel/random/uuid")?.trim().to_owned();
        tokens += &format!("{token},{user},{name},{group}\n");
        let server = json!({"server": format!("https://{}", network::API_SERVER), "certificate-authority": format!("{SHARED_DIR}/ca.crt")});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": name}}],
            "current-context": "local",
        });
        write(kubeconfig(&name), config.to_string())?;
    }
    write(format!("{SHARED_DIR}/tokens.csv"), tokens)
}

fn start_one(name: &str, flags: &[&str]) -> Result<()> {
    service::start(name, cmd!(format!("{KIT_DIR}/bin/{name}")).args(flags), None)
}

pub fn start(kubernetes: &str) -> Result<()> {
    // An API server refuses a gate that it does not know.
    let gates = if kubernetes >= "1.34" { "SizeBasedListCostEstimate=false" } else { "" };
    start_one("etcd", &[&format!("--data-dir={SHARED_DIR}/etcd"), "--log-level=warn", "--unsafe-no-fsync"])?;
    service::wait_until("etcd", || Ok(TcpStream::connect("127.0.0.1:2379").map(drop)?))?;
    start_one(
        "kube-apiserver",
        &[
            "--etcd-servers=http://127.0.0.1:2379",
            "--secure-port=443",
            &format!("--advertise-address={}", network::address(1)),
            &format!("--service-cluster-ip-range={}", network::SERVICES),
            &format!("--tls-cert-file={SHARED_DIR}/server.crt"),
            &format!("--tls-private-key-file={SHARED_DIR}/server.key"),
            &format!("--token-auth-file={SHARED_DIR}/tokens.csv"),
            &format!("--service-account-key-file={SHARED_DIR}/ca.crt"),
            &format!("--service-account-signing-key-file={SHARED_DIR}/ca.key"),
            "--service-account-issuer=https://kubernetes.default.svc",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--allow-privileged",
            // Calls a webhook on one of its endpoints, since nothing here routes a service's address.
            "--enable-aggregator-routing",
            "--kubelet-preferred-address-types=InternalIP",
            "--enable-priority-and-fairness=false",
            &format!("--feature-gates={gates}"),
        ],
    )?;
    service::wait_until("kube-apiserver", || {
        TcpStream::connect((network::API_SERVER, 443))?;
        kubectl().args(["get", "--raw=/readyz"]).read().map(drop)
    })?;

    let common = ["--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=1000"];
    let start_client = |name, flags: &[&str]| {
        start_one(name, &[&common, flags, &[&format!("--kubeconfig={}", kubeconfig(name))]].concat())
    };
    start_client("kube-scheduler", &[])?;
    start_client(
        "kube-controller-manager",
        &[
            &format!("--root-ca-file={SHARED_DIR}/ca.crt"),
            &format!("--service-account-private-key-file={SHARED_DIR}/ca.key"),
            "--flex-volume-plugin-dir=/var/lib/node/volume-plugins",
            "--node-monitor-period=1s",
            // A kubelet that is short of CPU is not a dead node.
            "--node-monitor-grace-period=5m",
        ],
    )
}
