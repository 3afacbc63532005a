//! Each container's own pipe directory, which decides the MPS daemon that its next CUDA process joins.
//!
//! The directory holds only `control`, a symbolic link to one of the sockets in the GPU's client folder. A container
//! mounts both folders, so the link can be changed while it runs, and needs no care when a daemon restarts.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use gpushare_api::names::{MPS_MOUNT, MPS_SOCKETS_MOUNT};

use crate::state_dir::{CONTROL_SOCKET, DaemonId, StateDir, client_socket_name, remove_if_present};

pub trait PipeDirs: Send + Sync {
    /// Makes the directory if it is missing.
    fn point(&self, number: u32, daemon: DaemonId) -> io::Result<()>;
    /// The quarantine's record of why each directory leads where it does.
    fn load_record(&self) -> io::Result<String>;
    fn store_record(&self, record: &str) -> io::Result<()>;
}

/// The directories of the GPU with this UUID.
pub struct GpuPipeDirs(pub StateDir, pub String);

impl PipeDirs for GpuPipeDirs {
    fn point(&self, number: u32, daemon: DaemonId) -> io::Result<()> {
        let dir = self.0.pipe_dir(&self.1, number);
        let (link, target) =
            (dir.join(CONTROL_SOCKET), PathBuf::from(MPS_SOCKETS_MOUNT).join(client_socket_name(daemon)));
        if fs::read_link(&link).is_ok_and(|found| found == target) {
            return Ok(());
        }
        // A process that finds no link runs without MPS, so the new one takes the old one's place in one step.
        let draft = dir.with_extension("draft");
        fs::create_dir_all(&dir)?;
        remove_if_present(&draft)?;
        symlink(target, &draft)?;
        fs::rename(draft, link)
    }

    fn load_record(&self) -> io::Result<String> {
        fs::read_to_string(self.0.quarantine_file(&self.1))
    }

    fn store_record(&self, record: &str) -> io::Result<()> {
        let file = self.0.quarantine_file(&self.1);
        fs::create_dir_all(self.0.client_dir(&self.1))?;
        fs::write(file.with_extension("draft"), record)?;
        fs::rename(file.with_extension("draft"), file)
    }
}

/// What a process has as its pipe directory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PipeMount {
    #[default]
    Own,
    /// The GPU's client folder, which release 0.1 gave to every container. It leads only to the shared daemon.
    ClientFolder,
    /// A folder that has since been deleted on the node. Only a restart of the container mounts the new one.
    Deleted,
}

impl PipeMount {
    /// Reads `/proc/PID/mountinfo`, whose fourth and fifth fields are a mount's source and its place.
    pub fn of(mountinfo: &str) -> Self {
        let source = |place: &str| {
            mountinfo.lines().find_map(|line| {
                let mut fields = line.split(' ').skip(3);
                let source = fields.next()?;
                // In many images /var/run and /run are one folder, under either name.
                Path::new(fields.next()?).ends_with(place.trim_start_matches('/')).then_some(source)
            })
        };
        match [source(MPS_MOUNT), source(MPS_SOCKETS_MOUNT)] {
            sources if sources.iter().flatten().any(|source| source.ends_with("//deleted")) => Self::Deleted,
            [_, Some(_)] => Self::Own,
            [_, None] => Self::ClientFolder,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_holds_one_link_whichever_daemon_it_leads_to() {
        let folder = tempfile::tempdir().unwrap();
        let dirs = GpuPipeDirs(StateDir { path: folder.path().into() }, "GPU-0".into());
        for (daemon, socket) in [(0, "control"), (7, "control-7"), (7, "control-7"), (0, "control")] {
            dirs.point(3, daemon).unwrap();
            let entries = fs::read_dir(dirs.0.pipe_dir("GPU-0", 3)).unwrap();
            let targets: Vec<_> = entries.map(|entry| fs::read_link(entry.unwrap().path()).unwrap()).collect();
            assert_eq!(targets, [Path::new(MPS_SOCKETS_MOUNT).join(socket)]);
        }
    }

    #[test]
    fn mounts_tell_a_container_of_each_release_and_a_deleted_folder() {
        let mount =
            |source: &str, place: &str| format!("91 80 254:0 {source} {place} ro,relatime - ext4 /dev/vda rw\n");
        let own = mount("/mps/GPU-0/containers/0", MPS_MOUNT);
        let cases = [
            (own.clone() + &mount("/mps/GPU-0/client", MPS_SOCKETS_MOUNT), PipeMount::Own),
            (own.clone() + &mount("/mps/GPU-0/client", "/var/run/gpushare/mps-sockets"), PipeMount::Own),
            (mount("/mps/GPU-0/client", MPS_MOUNT), PipeMount::ClientFolder),
            (mount("/mps/GPU-0/client//deleted", MPS_MOUNT), PipeMount::Deleted),
            (own + &mount("/mps/GPU-0/client//deleted", MPS_SOCKETS_MOUNT), PipeMount::Deleted),
            (mount("/data//deleted", "/data"), PipeMount::ClientFolder),
        ];
        for (mountinfo, expected) in cases {
            assert_eq!(PipeMount::of(&mountinfo), expected, "{mountinfo}");
        }
    }
}
