//! Wraps runc on a node with no cgroup controllers. Containers keep their cgroups and device rules there,
//! but lose their CPU and memory limits, which runc would fail to set.

use std::{env, fs, os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::Result;
use serde_json::Value;

use crate::kit::KIT_DIR;

pub fn main() -> Result<u8> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    if let Some(bundle) = arguments.iter().skip_while(|argument| *argument != "--bundle").nth(1) {
        let file = Path::new(bundle).join("config.json");
        let mut container: Value = serde_json::from_slice(&fs::read(&file)?)?;
        if let Some(Value::Object(resources)) = container.pointer_mut("/linux/resources") {
            resources.retain(|name, _| name == "devices");
        }
        fs::write(file, container.to_string())?;
    }
    Err(Command::new(format!("{KIT_DIR}/bin/runc")).args(arguments).exec().into())
}
