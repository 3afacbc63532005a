//! The machine's processes: opens one by its PID, finds its owner, and kills it.

use std::{
    fs, io,
    os::fd::{OwnedFd, RawFd},
    sync::Arc,
};

use procfs::process::{Stat, StatFlags};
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
    /// All of its threads have begun to exit, and Linux is still freeing its host memory or closing its descriptors.
    fn is_exiting(&self) -> bool;
    /// `None` if the process is exiting, has exited or is in no container.
    fn owner(&self) -> Option<Owner>;
    /// The version of the `libcuda` that it has loaded.
    fn libcuda_version(&self) -> Option<String>;
    /// `None` if the process is exiting or has exited.
    fn pipe_mount(&self) -> Option<PipeMount>;
    /// Sends SIGKILL.
    fn kill(&self) -> io::Result<()>;
}

type FindOwner = Arc<dyn Fn(u32) -> Option<Owner> + Send + Sync>;

/// The real processes, as `/proc` lists them.
#[derive(Clone)]
pub struct ProcFs(FindOwner);

impl ProcFs {
    /// `find_owner` says whose the thread with an ID is. It need not guard against the reuse of IDs.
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
    /// A thread that has not begun to exit. `/proc` shows no mounts of one that has, and with cgroup v1 no cgroup.
    fn living_thread(&self) -> Option<u32> {
        let is_exiting = |stat: &Stat| stat.flags & StatFlags::PF_EXITING.bits() != 0;
        // A process that `/proc` hides from this user counts as running.
        let process = procfs::process::Process::new(self.pid().cast_signed()).ok();
        let Some(process) = process.filter(|process| process.stat().is_ok_and(|main| is_exiting(&main))) else {
            return Some(self.pid());
        };
        let mut threads = process.tasks().ok()?.flatten();
        threads
            .find(|thread| thread.stat().is_ok_and(|stat| !is_exiting(&stat)))
            .map(|thread| thread.tid.cast_unsigned())
    }

    fn read(&self, file: &str) -> Option<String> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.living_thread()?)).ok().filter(|_| !self.has_exited())?;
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

    fn is_exiting(&self) -> bool {
        self.living_thread().is_none() && !self.has_exited()
    }

    fn owner(&self) -> Option<Owner> {
        // If the process is alive after the lookup, then the PID was still its own during the lookup.
        (self.find_owner)(self.living_thread()?).filter(|_| !self.has_exited())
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
    use std::{
        process::Command,
        thread,
        time::{Duration, Instant},
    };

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
    fn a_process_whose_main_thread_has_exited_is_read_through_another() {
        let code = "import ctypes, threading, time
ctypes.CDLL(None).prctl(15, b') Z \\xff')  # PR_SET_NAME: a name is any bytes.
threading.Thread(target=time.sleep, args=[600]).start()
ctypes.CDLL(None).pthread_exit(None)";
        let mut child = Command::new("python3").args(["-c", code]).spawn().unwrap();
        let process = ProcFs::new(|thread| Some(owner(&thread.to_string()))).open(child.id()).unwrap();
        let (main_thread, deadline) = (Some(owner(&child.id().to_string())), Instant::now() + Duration::from_secs(60));
        while process.owner() == main_thread && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
        let (found, has_mounts, is_exiting) = (process.owner(), process.pipe_mount().is_some(), process.is_exiting());
        process.kill().unwrap();
        child.wait().unwrap();
        assert!(found.is_some() && found != main_thread, "{found:?}");
        assert_eq!((has_mounts, is_exiting, process.is_exiting()), (true, false, false));
    }
}
