//! Takes a node from empty namespaces to the user's command.

use std::{
    env, fs,
    os::unix::{fs::symlink, process::CommandExt},
    path::PathBuf,
    process::Command,
    thread,
    time::Instant,
};

use anyhow::Result;

use super::{
    chart,
    config::{CONTROL, NodeConfig, SHARED_DIR},
    containerd,
    control_plane::{self, kubectl},
    filesystem, network,
    node::{self, Service},
    service,
};
use crate::shell::{Run, WAIT_TIMEOUT, cmd, join, progress, wait_for};

pub fn run(config: &NodeConfig) -> Result<u8> {
    let began = Instant::now();
    progress(format!("Starting {}", config.node_name()));
    filesystem::prepare(config)?;
    network::prepare(config.node)?;
    if config.node == 1 {
        prepare_tools(config)?;
        control_plane::write_credentials()?;
    }
    node::configure(config)?;
    start(config)?;
    progress(format!("Ready after {} s", began.elapsed().as_secs()));

    let error = Command::new(&config.options.command[0]).args(&config.options.command[1..]).exec();
    eprintln!("error: cannot run {}: {error}", config.options.command[0]);
    Ok(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 })
}

fn start(config: &NodeConfig) -> Result<()> {
    node::start_runtime(config)?;
    let images = [&config.artifacts.support_images[..], std::slice::from_ref(&config.artifacts.product)].concat();
    thread::scope(|scope| {
        let import = scope.spawn(|| containerd::import(&images));
        if config.node == 1 {
            control_plane::start(&config.artifacts.kubernetes)?;
        }
        join(import)
    })?;
    Service::Kubelet.start(config)?;
    wait_until_ready(config).inspect_err(|_| print_diagnostics())?;
    if config.node == 1 && !config.options.no_install {
        chart::install(config).inspect_err(|error| {
            if error.to_string().starts_with("gave up") {
                print_diagnostics();
            }
        })?;
    }
    Ok(())
}

fn wait_until_ready(config: &NodeConfig) -> Result<()> {
    let timeout = format!("--timeout={}s", WAIT_TIMEOUT.as_secs());
    let node = format!("node/{}", config.node_name());
    wait_for("the node to register", || kubectl().args(["get", &node]).read())?;
    kubectl().args(["wait", "--for=condition=Ready", &node, &timeout]).read()?;
    wait_for("the node to take pods", || {
        let found =
            kubectl().args(["get", &node, "serviceaccount/default", "configmap/kube-root-ca.crt", "-ojson"]).read()?;
        anyhow::ensure!(!found.contains("node.kubernetes.io/not-ready"), "it is tainted");
        Ok(())
    })
}

/// Puts the cluster's tools on `PATH`, and keeps what they write out of the user's home.
fn prepare_tools(config: &NodeConfig) -> Result<()> {
    let bin = PathBuf::from(SHARED_DIR).join("bin");
    fs::create_dir(&bin)?;
    fs::copy("/proc/self/exe", bin.join(CONTROL))?;
    for tool in ["kubectl", "helm", "ctr"] {
        symlink(config.artifacts.tool(tool), bin.join(tool))?;
    }
    for program in ["kubectl-gpushare", "simulated-gpu"] {
        symlink(config.artifacts.programs.join(program), bin.join(program))?;
    }
    let own = env::var_os("PATH").unwrap_or_default();
    let path =
        env::join_paths([bin].into_iter().chain(env::split_paths(&own)).chain(config.artifacts.python_tools.clone()))?;
    // SAFETY: no other thread has been started yet.
    unsafe {
        env::set_var("PATH", path);
        env::set_var("KUBECONFIG", control_plane::kubeconfig("admin"));
        // This spares kubectl and Helm a quarter of the CPU that they take to start.
        env::set_var("GOGC", "400");
        env::set_var("CONTAINERD_NAMESPACE", "k8s.io");
        env::set_var("GPUSHARE_CHART", &config.artifacts.chart);
        env::set_var(
            "GPUSHARE_GPUS",
            if config.options.real { "real" } else { config.options.gpus.as_deref().unwrap_or("16") },
        );
        env::set_var("GPUSHARE_IMAGE", &config.artifacts.product.name);
        for name in ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
            env::set_var(name, format!("{SHARED_DIR}/home/{}", name.to_lowercase()));
        }
    }
    Ok(())
}

/// Prints the state and the logs of a cluster that did not come up, since it is about to be deleted.
fn print_diagnostics() {
    for query in ["get nodes,pods -A -owide", "get events -A --field-selector=type=Warning", "get gpunodes -oyaml"] {
        progress(format!("kubectl {query}"));
        kubectl().args(query.split(' ')).arg("--request-timeout=20s").show().ok();
    }
    for file in
        cmd!("find", "/var/log", "-type", "f", "-name", "*.log", "-size", "+0").read().unwrap_or_default().lines()
    {
        progress(format!("{file}\n{}", service::tail(file, 15)));
    }
}
