//! The files that gpushare keeps on a node.
//!
//! None of these paths may ever move. The kubelet mounts them again whenever it restarts a container, and the keeper
//! may be from an older release than the plugin.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::{fs::PermissionsExt, net::UnixListener},
    path::{Path, PathBuf},
};

/// Numbers one of a GPU's MPS daemons. Besides the shared one, a GPU has extra daemons for pods in quarantine.
pub type DaemonId = u32;
pub const SHARED_DAEMON: DaemonId = 0;

/// The name of the socket that CUDA looks for in its pipe directory.
pub const CONTROL_SOCKET: &str = "control";

#[derive(Clone, Debug, clap::Args)]
pub struct StateDir {
    /// gpushare's folder on the node, mounted here at the same path.
    #[arg(long = "state-dir", value_name = "STATE_DIR", default_value = "/var/lib/gpushare")]
    pub path: PathBuf,
}

impl StateDir {
    pub fn keeper_socket(&self) -> PathBuf {
        self.path.join("keeper.sock")
    }

    fn gpu_dir(&self, gpu: &str) -> PathBuf {
        self.path.join("mps").join(gpu)
    }

    /// An MPS daemon's own folder, with its privileged socket.
    pub fn daemon_dir(&self, gpu: &str, daemon: DaemonId) -> PathBuf {
        self.gpu_dir(gpu).join(numbered("daemon", daemon))
    }

    /// The sockets that pods may reach. A pod of release 0.1 has this folder as its pipe directory.
    pub fn client_dir(&self, gpu: &str) -> PathBuf {
        self.gpu_dir(gpu).join("client")
    }

    /// A hard link to the daemon's unprivileged socket.
    pub fn client_socket(&self, gpu: &str, daemon: DaemonId) -> PathBuf {
        self.client_dir(gpu).join(client_socket_name(daemon))
    }

    /// One container's pipe directory. It has nothing but a symbolic link to one of the client sockets.
    pub fn pipe_dir(&self, gpu: &str, number: u32) -> PathBuf {
        self.gpu_dir(gpu).join("containers").join(number.to_string())
    }

    pub fn quarantine_file(&self, gpu: &str) -> PathBuf {
        self.gpu_dir(gpu).join("quarantine.json")
    }

    /// What sidecars get: a folder with the node's socket.
    pub fn node_dir(&self) -> PathBuf {
        self.path.join("node")
    }

    pub fn spawn_safe_dir(&self) -> PathBuf {
        self.path.join("spawn-safe")
    }

    /// Waits until no other `program` runs on the node. The lock is held for as long as the returned file is open.
    pub fn lock(&self, program: &str) -> io::Result<File> {
        fs::create_dir_all(&self.path)?;
        // Pods reach the folders inside through their mounts; the node's own users need no access.
        fs::set_permissions(&self.path, Permissions::from_mode(0o700))?;
        // A policy that has no type for containers' files refuses the label, and may not need it.
        if let Err(error) = crate::selinux::label_for_containers(&self.path) {
            tracing::warn!("labelling {} for SELinux: {error}", self.path.display());
        }
        let file = File::create(self.path.join(format!("{program}.lock")))?;
        file.lock()?;
        Ok(file)
    }
}

pub fn client_socket_name(daemon: DaemonId) -> String {
    numbered(CONTROL_SOCKET, daemon)
}

fn numbered(name: &str, daemon: DaemonId) -> String {
    if daemon == SHARED_DAEMON { name.to_owned() } else { format!("{name}-{daemon}") }
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Listens at `path`, in place of whatever an earlier process left there.
pub fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    remove_if_present(path)?;
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(listener)
}

/// [`listen`], for tokio.
pub fn listen_async(path: &Path, mode: u32) -> io::Result<tokio::net::UnixListener> {
    let listener = listen(path, mode)?;
    listener.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(listener)
}
