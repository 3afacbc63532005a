//! The folder in which one user's daemon keeps its sockets and files. Whoever holds its lock owns what is in it.
//!
//! It is in `/tmp` and not in `XDG_RUNTIME_DIR`, which cron and `su` do not set and a logout deletes: all of a user's runs
//! must find the same daemon.

use std::{
    env,
    fs::{self, DirBuilder, File, TryLockError},
    io::ErrorKind,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{self, PathBuf},
};

use anyhow::{Context, Result, ensure};
use gpushare_api::names::PIPE_DIRECTORY_ENV;
use rustix::{
    fs::{StatVfsMountFlags, statvfs},
    process::geteuid,
};

use crate::processes;

const FOLDER_ENV: &str = "GPUSHARE_TMPDIR";
/// A socket's path has at most 107 bytes, and MPS's longest lies 71 below the folder.
const MAX_PATH_BYTES: usize = 36;

pub struct StateFolder {
    pub path: PathBuf,
}

impl StateFolder {
    pub fn of_user() -> Result<Self> {
        let parent = env::var_os(FOLDER_ENV).filter(|path| !path.is_empty()).unwrap_or("/tmp".into());
        let path = path::absolute(parent)?.join(format!("gpushare-{}", geteuid().as_raw()));
        // LD_PRELOAD takes a space or a colon for the end of a path.
        let fits = path.to_str().is_some_and(|text| text.len() <= MAX_PATH_BYTES && !text.contains([' ', ':']));
        ensure!(
            fits,
            "{} is too long for a socket, or has a space or a colon: set {FOLDER_ENV} to a short and plain path",
            path.display()
        );
        Ok(Self { path })
    }

    pub fn socket(&self) -> PathBuf {
        self.path.join("daemon.sock")
    }

    pub fn log(&self) -> PathBuf {
        self.path.join("daemon.log")
    }

    /// Makes the folder if it is missing, and refuses one that another user could read or have filled.
    pub fn prepare(&self) -> Result<()> {
        let (shown, cure) =
            (self.path.display(), format!("set {FOLDER_ENV} to another folder, the same for all your runs"));
        let about = loop {
            match DirBuilder::new().mode(0o700).create(&self.path) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    anyhow::bail!("cannot make {shown} ({error}): {cure}")
                }
                _ => {}
            }
            // A daemon that is leaving may have removed it again.
            match fs::symlink_metadata(&self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                about => break about?,
            }
        };
        let is_private = about.is_dir() && about.uid() == geteuid().as_raw() && about.mode() & 0o077 == 0;
        ensure!(is_private, "{shown} is not a folder that only you can use: have it removed, or {cure}");
        let is_noexec = statvfs(&self.path).is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::NOEXEC));
        ensure!(!is_noexec, "{shown} is mounted with noexec, so no library can be loaded from it: {cure}");
        Ok(())
    }

    /// `None` while a daemon has the lock, or has just removed the folder. It is held until the file is closed.
    pub fn try_lock(&self) -> Result<Option<File>> {
        let Ok(folder) = File::open(&self.path) else { return Ok(None) };
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked.with_context(|| format!("locking {}", self.path.display()))?,
        }
        let locked = folder.metadata()?.ino();
        Ok(fs::symlink_metadata(&self.path).is_ok_and(|now| now.ino() == locked).then_some(folder))
    }

    /// Removes what an earlier daemon has left: its MPS processes, and the files. The caller has the lock.
    pub fn empty(&self) -> Result<()> {
        let marker = format!("{PIPE_DIRECTORY_ENV}={}/", self.path.display());
        processes::kill_all(|| processes::all().filter(|pid| processes::is_mps(*pid, &marker)).collect());
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() { fs::remove_dir_all(entry.path()) } else { fs::remove_file(entry.path()) }?;
        }
        Ok(())
    }

    /// As [`Self::empty`], and removes the folder too.
    pub fn remove(&self) -> Result<()> {
        self.empty()?;
        Ok(fs::remove_dir(&self.path)?)
    }
}
