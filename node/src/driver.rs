//! Finds the node's NVIDIA driver and makes it usable from inside our own containers.
//!
//! The plugin and the keeper do not get the driver from the NVIDIA container runtime. On a node without a driver, that
//! would refuse to create their containers, and they could not report what is missing.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::state_dir::remove_if_present;

pub const MPS_CONTROL: &str = "nvidia-cuda-mps-control";
const MPS_SERVER: &str = "nvidia-cuda-mps-server";
const MODPROBE: &str = "nvidia-modprobe";
const NVML: &str = "libnvidia-ml.so.1";

/// The driver's folder under the GPU Operator, on GKE, by convention, and when installed from the system's packages.
const ROOTS: [&str; 4] = ["/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "/usr/local/nvidia", "/"];
const LIBRARY_DIRS: [&str; 5] =
    ["usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "lib64", "usr/lib"];
const PROGRAM_DIRS: [&str; 4] = ["usr/bin", "bin", "usr/sbin", "usr/local/bin"];

/// The device nodes without which CUDA does not start, and the arguments with which [`MODPROBE`] makes each.
const CONTROL_NODES: [(&str, &str); 2] = [("nvidiactl", "-c 255"), ("nvidia-uvm", "-u -c 0")];

#[derive(Clone, Debug, clap::Args)]
pub struct DriverSearch {
    /// Where the node's / is mounted.
    #[arg(long, default_value = "/host")]
    pub host_root: PathBuf,
    /// The node's folder that holds the NVIDIA driver. Left out, the usual places are tried.
    #[arg(long)]
    pub driver_root: Option<PathBuf>,
    /// A private folder for links to the driver's files.
    #[arg(long, default_value = "/tmp/driver")]
    pub links_dir: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error(
        "no NVIDIA driver ({NVML}) under {0} on the node: install it, or set the chart's driver.root to its folder"
    )]
    Missing(String),
    #[error(
        "the NVIDIA driver in {0} has no {1}: install the driver's compute utilities, which hold MPS. Shares need \
         those of driver {oldest} or later",
        oldest = gpushare_api::driver::OLDEST_TESTED
    )]
    Incomplete(PathBuf, &'static str),
    #[error(
        "the node has no /dev/{name}, and `{MODPROBE} {arguments}` did not make it ({why}): run that on the node at boot"
    )]
    NoDeviceNode { name: String, arguments: String, why: String },
    #[error("linking to the NVIDIA driver's files: {0}")]
    Link(#[from] io::Error),
}

#[derive(Clone, Debug)]
pub struct Driver {
    /// The driver's folder, as the node sees it.
    pub root: PathBuf,
    /// The folder holds the driver alone, so that a container can mount all of it.
    pub has_own_folder: bool,
    /// The folder with the `nvidia*` device nodes, as the node sees it.
    pub device_dir: PathBuf,
    /// The folder with its libraries, as this process sees it.
    library_dir: PathBuf,
    host_root: PathBuf,
    links: PathBuf,
}

/// Where `path` is if `root` stands for `/`.
pub fn below(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// Follows symbolic links as if `root` were `/`, because a distribution's packages use absolute links.
fn resolve(root: &Path, mut path: PathBuf) -> Option<PathBuf> {
    for _ in 0..16 {
        path = match fs::read_link(&path) {
            Ok(target) if target.is_absolute() => below(root, &target),
            Ok(target) => path.parent()?.join(target),
            Err(_) => return path.is_file().then_some(path),
        };
    }
    None
}

fn find_program(root: &Path, name: &str) -> Option<PathBuf> {
    PROGRAM_DIRS.iter().find_map(|dir| resolve(root, root.join(dir).join(name)))
}

impl DriverSearch {
    /// Finds the driver, and links its libraries and MPS programs into one folder. Putting the node's own library
    /// folder on the search path would load the node's C library as well.
    pub fn find(&self) -> Result<Driver, DriverError> {
        let roots = self.driver_root.clone().map_or_else(|| ROOTS.map(PathBuf::from).to_vec(), |root| vec![root]);
        let found = roots.iter().find_map(|root| {
            let here = below(&self.host_root, root);
            let mut dirs = LIBRARY_DIRS.iter().map(|dir| here.join(dir));
            let libraries = dirs.find(|dir| resolve(&here, dir.join(NVML)).is_some())?;
            Some((root, here, libraries))
        });
        let (root, here, libraries) = found.ok_or_else(|| {
            DriverError::Missing(roots.iter().map(|root| root.display().to_string()).collect::<Vec<_>>().join(", "))
        })?;

        fs::create_dir_all(&self.links_dir)?;
        for program in [MPS_CONTROL, MPS_SERVER] {
            let path = find_program(&here, program);
            self.link(program.as_ref(), &path.ok_or_else(|| DriverError::Incomplete(root.clone(), program))?)?;
        }
        for entry in fs::read_dir(&libraries)? {
            let entry = entry?;
            let name = entry.file_name();
            let is_drivers = ["libcuda.so", "libnvidia-"].iter().any(|start| name.to_string_lossy().starts_with(start));
            if is_drivers && let Some(path) = resolve(&here, entry.path()) {
                self.link(&name, &path)?;
            }
        }

        let nodes_in_root = !self.host_root.join("dev/nvidiactl").exists() && here.join("dev/nvidiactl").exists();
        Ok(Driver {
            root: root.clone(),
            has_own_folder: !here.join("usr").exists(),
            device_dir: if nodes_in_root { root.join("dev") } else { "/dev".into() },
            library_dir: libraries,
            host_root: self.host_root.clone(),
            links: self.links_dir.clone(),
        })
    }

    fn link(&self, name: &OsStr, target: &Path) -> io::Result<()> {
        let link = self.links_dir.join(name);
        if fs::read_link(&link).is_ok_and(|old| old == target) {
            return Ok(());
        }
        remove_if_present(&link)?;
        symlink(target, link)
    }
}

impl Driver {
    pub fn nvml_path(&self) -> PathBuf {
        self.links.join(NVML)
    }

    pub fn mps_control_path(&self) -> PathBuf {
        self.links.join(MPS_CONTROL)
    }

    /// Where the node has the file that this process sees at `path`.
    fn on_node(&self, path: &Path) -> PathBuf {
        Path::new("/").join(path.strip_prefix(&self.host_root).unwrap_or(path))
    }

    /// Each name in the driver's library folder that `wanted` accepts, with the node's path of the file behind it.
    pub fn libraries(&self, wanted: impl Fn(&str) -> bool) -> io::Result<BTreeMap<String, PathBuf>> {
        let root = below(&self.host_root, &self.root);
        let mut found = BTreeMap::new();
        for entry in fs::read_dir(&self.library_dir)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if wanted(&name)
                && let Some(file) = resolve(&root, self.library_dir.join(&name))
            {
                found.insert(name, self.on_node(&file));
            }
        }
        Ok(found)
    }

    /// The node's path of one of the driver's programs.
    pub fn program(&self, name: &str) -> Option<PathBuf> {
        find_program(&below(&self.host_root, &self.root), name).map(|file| self.on_node(&file))
    }

    /// False while the GPU Operator's driver pod restarts, because that takes the driver's folder away.
    pub fn is_present(&self) -> bool {
        self.nvml_path().exists()
    }

    /// Makes sure that the node has the device nodes that CUDA needs for the GPUs with these minor numbers. Most
    /// installations load `nvidia-uvm` and make the nodes only when a program on the node itself starts CUDA.
    pub fn create_device_nodes(&self, minors: impl IntoIterator<Item = u32>) -> Result<(), DriverError> {
        let control = CONTROL_NODES.map(|(name, arguments)| (name.to_owned(), arguments.to_owned()));
        let gpus = minors.into_iter().map(|minor| (format!("nvidia{minor}"), format!("-c {minor}")));
        for (name, arguments) in control.into_iter().chain(gpus) {
            let node = below(&self.host_root, &self.device_dir).join(&name);
            if !node.exists() {
                let outcome = self.modprobe(&arguments).unwrap_or_else(|error| error.to_string());
                if !node.exists() {
                    return Err(DriverError::NoDeviceNode { name, arguments, why: outcome });
                }
            }
        }
        Ok(())
    }

    /// Runs NVIDIA's program in the file system that has the kernel modules and the device nodes. Says how it exited.
    fn modprobe(&self, arguments: &str) -> io::Result<String> {
        let program = self.program(MODPROBE).ok_or_else(|| io::Error::other("the driver has no such program"))?;
        let system = if self.has_own_folder { Path::new("/") } else { &self.root };
        let root = below(&self.host_root, system);
        let program = Path::new("/").join(program.strip_prefix(system).unwrap_or(&program));
        // The program is setuid, so an ordinary user can run it, but not through `chroot`.
        let mut command = Command::new(if root == Path::new("/") { program.as_os_str() } else { "chroot".as_ref() });
        if root != Path::new("/") {
            command.args([root, program]);
        }
        Ok(command.args(arguments.split(' ')).status()?.to_string())
    }

    /// A command that finds the driver's libraries and programs, and has none of our own environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", &self.links).env("LD_LIBRARY_PATH", &self.links);
        command
    }

    /// The names of the driver's device nodes on the node.
    pub fn device_nodes(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(below(&self.host_root, &self.device_dir))? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with("nvidia") && fs::metadata(entry.path())?.file_type().is_char_device() {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Creates, in this container, the device nodes that appeared on the node after the container was created.
    pub fn copy_device_nodes(&self) -> io::Result<()> {
        for name in self.device_nodes()? {
            let ours = Path::new("/dev").join(&name);
            if !ours.exists() {
                let number = fs::metadata(below(&self.host_root, &self.device_dir).join(&name))?.rdev();
                mknodat(CWD, &ours, FileType::CharacterDevice, Mode::from_raw_mode(0o666), number)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node_with(files: &[&str]) -> (tempfile::TempDir, DriverSearch) {
        let dir = tempfile::tempdir().unwrap();
        let search =
            DriverSearch { host_root: dir.path().join("host"), driver_root: None, links_dir: dir.path().join("l") };
        for file in files {
            let path = search.host_root.join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, file).unwrap();
        }
        (dir, search)
    }

    #[test]
    fn a_packaged_driver_is_found_through_absolute_links_and_the_nodes_libc_is_left_out() {
        let (_dir, search) = node_with(&[
            "usr/lib64/nvidia/libnvidia-ml.so.580",
            "usr/lib64/libc.so.6",
            "usr/bin/nvidia-cuda-mps-control",
            "usr/bin/nvidia-cuda-mps-server",
        ]);
        symlink("/usr/lib64/nvidia/libnvidia-ml.so.580", search.host_root.join("usr/lib64").join(NVML)).unwrap();
        let driver = search.find().unwrap();
        assert_eq!((driver.root.as_path(), driver.has_own_folder), (Path::new("/"), false));
        assert_eq!(fs::read_to_string(driver.nvml_path()).unwrap(), "usr/lib64/nvidia/libnvidia-ml.so.580");
        assert!(!search.links_dir.join("libc.so.6").exists());
        let libraries = driver.libraries(|name| name.starts_with("libnvidia-")).unwrap();
        assert_eq!(libraries, [(NVML.into(), "/usr/lib64/nvidia/libnvidia-ml.so.580".into())].into());
        let refusal = driver.create_device_nodes([]).unwrap_err().to_string();
        assert!(refusal.contains("no /dev/nvidiactl") && refusal.contains("no such program"), "{refusal}");
    }

    #[test]
    fn gkes_driver_has_a_folder_of_its_own() {
        let (_dir, search) = node_with(&[
            "home/kubernetes/bin/nvidia/lib64/libnvidia-ml.so.1",
            "home/kubernetes/bin/nvidia/bin/nvidia-cuda-mps-control",
            "home/kubernetes/bin/nvidia/bin/nvidia-cuda-mps-server",
        ]);
        let driver = search.find().unwrap();
        assert_eq!((driver.root.as_path(), driver.has_own_folder), (Path::new(ROOTS[1]), true));
    }

    #[test]
    fn what_is_missing_is_named() {
        let (_dir, search) = node_with(&["etc/hosts"]);
        assert!(search.find().unwrap_err().to_string().contains("driver.root"));
        let (_dir, search) = node_with(&["usr/lib64/libnvidia-ml.so.1"]);
        assert!(search.find().unwrap_err().to_string().contains("has no nvidia-cuda-mps-control"));
    }
}
