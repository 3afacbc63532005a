//! `local-cluster`, with which a test controls the node that it is on.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::Value;

use super::{
    boot, chart,
    config::{CONTROL, NodeConfig, Options, SHARED_DIR, node_name},
    containerd,
    control_plane::MAX_NODES,
    network,
    node::{self, Service},
    registry,
    sandbox::{self, added_node},
    service,
};
use crate::{archive::write_layer, images::WORKLOAD, shell::cmd};

/// Controls the node of the local cluster that it is run on. Each service's log is /var/log/NAME.log.
#[derive(Parser)]
#[command(name = CONTROL)]
enum Action {
    /// Stop a service
    Stop { service: Service },
    /// Start a service
    Start { service: Service },
    /// Stop a service and start it again
    Restart { service: Service },
    /// Kill the node's services and containers and clear /run; the disk and the control plane stay
    PowerOff,
    /// Start the node after power-off
    PowerOn,
    /// power-off, then power-on
    Reboot,
    /// Wait until the chart's pods are ready, the node offers its GPUs and the webhook answers
    Wait,
    /// Give the node a new image: one that it started with, and more
    Image {
        name: String,
        #[arg(long, default_value = WORKLOAD)]
        from: String,
        /// A folder to lay over the image's root
        #[arg(long, value_name = "DIR")]
        files: Option<PathBuf>,
        #[arg(long, value_name = "NAME=VALUE")]
        env: Vec<String>,
    },
    /// Add a node with a kubelet and simulated GPUs of its own, and print its name
    AddNode {
        #[arg(long)]
        gpus: Option<String>,
    },
    /// Run a command on an added node
    On {
        node: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    #[command(hide = true)]
    Sandbox { config: String },
    #[command(hide = true)]
    Init { config: String },
    #[command(hide = true)]
    Boot { config: String },
    #[command(hide = true)]
    Registry,
}

pub fn main() -> Result<u8> {
    match Action::parse() {
        Action::Sandbox { config } => return sandbox::run(&serde_json::from_str(&config)?, None),
        Action::Init { config } => return sandbox::init(&serde_json::from_str(&config)?),
        Action::Boot { config } => return boot::run(&serde_json::from_str(&config)?),
        Action::Registry => return registry::serve(),
        // Reading the config first makes sure that this is a node, and not the machine itself.
        action => act(action, &node::read_config()?)?,
    }
    Ok(0)
}

fn act(action: Action, config: &NodeConfig) -> Result<()> {
    let power_on = || node::start_runtime(config).and_then(|()| Service::Kubelet.start(config));
    match action {
        Action::Stop { service } => service::stop(service.name()),
        Action::Start { service } => service.start(config),
        Action::Restart { service } => service::stop(service.name()).and_then(|()| service.start(config)),
        Action::Wait => chart::wait(config),
        Action::PowerOff => node::power_off(),
        Action::PowerOn => power_on(),
        Action::Reboot => node::power_off().and_then(|()| power_on()),
        Action::Image { name, from, files, env } => derive_image(config, name, &from, files.as_deref(), env),
        Action::AddNode { gpus } => add_node(config, gpus),
        Action::On { node, command } => {
            let pid = added_node(&node)?;
            Err(Command::new("nsenter").args(["--all", "--target", &pid, "--"]).args(command).exec().into())
        }
        Action::Sandbox { .. } | Action::Init { .. } | Action::Boot { .. } | Action::Registry => unreachable!(),
    }
}

fn derive_image(config: &NodeConfig, name: String, from: &str, files: Option<&Path>, env: Vec<String>) -> Result<()> {
    let base =
        config.artifacts.support_images.iter().chain([&config.artifacts.product]).find(|image| image.name == from);
    let mut image = base.with_context(|| format!("the node did not start with an image {from}"))?.clone();
    image.name = name;
    let layer = tempfile::tempdir()?;
    if let Some(files) = files {
        write_layer(files, layer.path())?;
        image.layers.push(layer.path().into());
    }
    let inherited = image.config["Env"].as_array().cloned().unwrap_or_default();
    image.config["Env"] = inherited.into_iter().chain(env.into_iter().map(Value::from)).collect();
    containerd::import(&[image])
}

fn add_node(first: &NodeConfig, gpus: Option<String>) -> Result<()> {
    ensure!(first.node == 1, "nodes are added from the first node");
    let node = (2..=MAX_NODES).find(|node| added_node(&node_name(*node)).is_err());
    let node = node.with_context(|| format!("a cluster has at most {MAX_NODES} nodes"))?;
    let name = node_name(node);
    let ready = format!("{SHARED_DIR}/{name}.ready");
    let command = ["sh", "-c", "touch \"$0\" && exec sleep inf", &ready].map(String::from).into();
    let config = NodeConfig {
        node,
        artifacts: first.artifacts.clone(),
        options: Options { gpus, command, ..Options::default() },
    };

    let mut sandbox = cmd!("env");
    sandbox
        .args(["KUBECONFIG", "KUBECACHEDIR"].map(|name| format!("{name}={}", std::env::var(name).unwrap_or_default())));
    sandbox.args([&format!("{SHARED_DIR}/bin/{CONTROL}"), "sandbox", &serde_json::to_string(&config)?]);
    service::start(&name, &mut sandbox, None)?;
    service::wait_until(&name, || added_node(&name).map(drop))?;
    network::connect(node, &added_node(&name)?)?;
    service::wait_until(&name, || Ok(fs::metadata(&ready).map(drop)?))?;
    if !first.options.no_install {
        chart::wait_until_offered(&name)?;
    }
    println!("{name}");
    Ok(())
}
