//! The machine's processes: opens one by its PID, finds its owner, and kills it.

use std::{
    fs, io,
    os::fd::{OwnedFd, RawFd},
    sync::Arc,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open, pidfd_send_signal},
};

use crate::{allocation::Owner, libcuda, pipe_dirs::PipeMount};

pub trait ProcessTable: Send + Sync {
    fn pids(&self) -> io::Result<Vec<u32>>;
    fn open(&self, pid: u32) -> io::Result<Box<dyn Process>>;
}

/// A handle on one process. If that exits and another gets its PID, the handle still means the first.
pub trait Process: Send + Sync {
    fn pid(&self) -> u32;
    fn has_exited(&self) -> bool;
    /// False once all of its threads have begun to exit.
    fn has_address_space(&self) -> bool;
    /// `None` if the process has exited or is in no container. With cgroup v1, also while it exits.
    fn owner(&self) -> Option<Owner>;
    /// The version of the `libcuda` that it has loaded.
    fn libcuda_version(&self) -> Option<String>;
    /// `None` if the process has exited.
    fn pipe_mount(&self) -> Option<PipeMount>;
    /// Sends SIGKILL.
    fn kill(&self) -> io::Result<()>;
}

type FindOwner = Arc<dyn Fn(u32) -> Option<Owner> + Send + Sync>;

/// The real processes, as `/proc` lists them.
#[derive(Clone)]
pub struct ProcFs(FindOwner);

impl ProcFs {
    /// `find_owner` says whose the process with a PID is. It need not guard against the reuse of PIDs.
    pub fn new(find_owner: impl Fn(u32) -> Option<Owner> + Send + Sync + 'static) -> Self {
        Self(Arc::new(find_owner))
    }
}

impl ProcessTable for ProcFs {
    fn pids(&self) -> io::Result<Vec<u32>> {
        Ok(fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
    }

    fn open(&self, pid: u32) -> io::Result<Box<dyn Process>> {
        Ok(Box::new(LinuxProcess { pidfd: PidFd::open(pid)?, find_owner: self.0.clone() }))
    }
}

struct LinuxProcess {
    pidfd: PidFd,
    find_owner: FindOwner,
}

impl LinuxProcess {
    fn read(&self, file: &str) -> Option<String> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.pid())).ok().filter(|_| !self.has_exited())?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Process for LinuxProcess {
    fn pid(&self) -> u32 {
        self.pidfd.pid()
    }

    fn has_exited(&self) -> bool {
        self.pidfd.has_exited()
    }

    fn has_address_space(&self) -> bool {
        // Linux reads a command line from the thread's address space.
        let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten().flatten();
        threads.any(|thread| fs::read(thread.path().join("cmdline")).is_ok_and(|line| !line.is_empty()))
    }

    fn owner(&self) -> Option<Owner> {
        // If the process is alive after the lookup, then the PID was still its own during the lookup.
        (self.find_owner)(self.pid()).filter(|_| !self.has_exited())
    }

    fn libcuda_version(&self) -> Option<String> {
        libcuda::loaded_version(&self.read("maps")?).map(String::from)
    }

    fn pipe_mount(&self) -> Option<PipeMount> {
        self.read("mountinfo").map(|mountinfo| PipeMount::of(&mountinfo))
    }

    fn kill(&self) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.pidfd.fd, Signal::KILL)?)
    }
}

/// Linux's file descriptor for a process.
#[derive(Debug)]
pub(crate) struct PidFd {
    pid: u32,
    fd: OwnedFd,
}

impl PidFd {
    pub fn open(pid: u32) -> io::Result<Self> {
        let raw = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { pid, fd: pidfd_open(raw, PidfdFlags::empty())? })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(&self.fd, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Duplicates one of the process's file descriptors into this process.
    pub fn copy_descriptor(&self, number: RawFd) -> rustix::io::Result<OwnedFd> {
        pidfd_getfd(&self.fd, number, PidfdGetfdFlags::empty())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::process::{WaitId, WaitIdOptions, waitid};

    use super::*;
    use crate::fixtures::owner;

    #[test]
    fn a_handle_outlives_its_process_without_reaching_another() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let table = ProcFs::new(|_| Some(owner("a")));
        let process = table.open(child.id()).unwrap();
        assert!(table.pids().unwrap().contains(&child.id()));
        assert!(!process.has_exited());
        assert_eq!(process.owner(), Some(owner("a")));
        process.kill().unwrap();
        child.wait().unwrap();
        assert!(process.has_exited());
        assert!(process.kill().is_err());
        assert_eq!(process.owner(), None);
    }

    #[test]
    fn a_process_that_is_still_listed_after_its_exit_has_no_address_space() {
        let table = ProcFs::new(|_| None);
        let mut child = Command::new("true").spawn().unwrap();
        waitid(WaitId::Pid(Pid::from_child(&child)), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        let has_one = |pid| table.open(pid).unwrap().has_address_space();
        assert_eq!([has_one(child.id()), has_one(std::process::id())], [false, true]);
        child.wait().unwrap();
    }
}
