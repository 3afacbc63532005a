//! Reads those settings of NVIDIA's container runtime that decide what it makes of `NVIDIA_VISIBLE_DEVICES`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use toml::{Table, Value};

const CONFIG: &str = "nvidia-container-runtime/config.toml";

#[derive(Clone, Debug, PartialEq)]
pub struct Toolkit {
    /// False if it ignores the variable in a container that is not privileged.
    pub reads_variable: bool,
    /// In the mode `cdi`, the kind under which it looks a bare UUID up in the node's CDI specs.
    pub cdi_kind: Option<String>,
}

/// The settings of the runtime at `program`. The GPU Operator installs them beside it, and packages in `/etc`.
pub fn read(program: &str, on_node: impl Fn(&Path) -> PathBuf) -> Toolkit {
    let folders = [Path::new(program).with_file_name(".config"), "/etc".into()];
    let text = folders.iter().find_map(|folder| fs::read_to_string(on_node(&folder.join(CONFIG))).ok());
    parse(program, &text.unwrap_or_default())
}

fn parse(program: &str, config: &str) -> Toolkit {
    let config = Value::Table(config.parse::<Table>().unwrap_or_default());
    let setting = |path: &str| path.split('.').try_fold(&config, |table, key| table.get(key));
    let text = |path| setting(path).and_then(Value::as_str);
    // The programs `nvidia-container-runtime.cdi` and `.legacy` ignore the configured mode.
    let fixed_mode = ["cdi", "legacy"].into_iter().find(|mode| program.ends_with(&format!(".{mode}")));
    let is_cdi = fixed_mode.or(text("nvidia-container-runtime.mode")) == Some("cdi");
    let kind = text("nvidia-container-runtime.modes.cdi.default-kind").unwrap_or("nvidia.com/gpu");
    let reads_variable = setting("accept-nvidia-visible-devices-envvar-when-unprivileged").and_then(Value::as_bool);
    Toolkit { reads_variable: reads_variable.unwrap_or(true), cdi_kind: is_cdi.then(|| kind.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mode_comes_from_the_programs_name_or_else_from_its_settings() {
        let operator = "[nvidia-container-runtime]\r\n  mode = \"cdi\"\r\n  [nvidia-container-runtime.modes.cdi]\r\n    \
                        default-kind = \"management.nvidia.com/gpu\"\r\n";
        let kind = |suffix, config| parse(&format!("/usr/bin/nvidia-container-runtime{suffix}"), config).cdi_kind;
        assert_eq!(kind("", operator).unwrap(), "management.nvidia.com/gpu");
        assert_eq!(kind(".cdi", "").unwrap(), "nvidia.com/gpu");
        assert_eq!((kind(".legacy", operator), kind("", "")), (None, None));
    }

    #[test]
    fn the_variable_is_read_unless_that_is_turned_off() {
        let off = "accept-nvidia-visible-devices-envvar-when-unprivileged = false";
        assert!(!parse("", off).reads_variable && parse("", &format!("#{off}")).reads_variable);
    }
}
