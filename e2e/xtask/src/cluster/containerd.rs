//! The node's containerd, through `ctr`.

use std::process::Command;

use anyhow::Result;

use crate::{
    archive::{self, Image},
    kit::KIT_DIR,
    shell::cmd,
};

pub fn ctr() -> Command {
    cmd!(format!("{KIT_DIR}/bin/ctr"), "--namespace=k8s.io")
}

pub fn import(images: &[Image]) -> Result<()> {
    archive::send(images, ctr().args(["images", "import", "-"]))
}
