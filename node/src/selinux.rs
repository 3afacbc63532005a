//! Labels gpushare's folder on a node, so that SELinux lets containers use what is mounted from it. The kubelet does
//! not relabel a device plugin's mounts.

use std::{fs, io, path::Path};

use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};

const ATTRIBUTE: &str = "security.selinux";
/// It has no categories, so it is open to every container, whichever categories that has.
const CONTAINER_FILE: &[u8] = b"system_u:object_r:container_file_t:s0\0";

/// Labels `dir` and all that is in it. What is created there later inherits its folder's type. A folder without a label
/// is on a node without SELinux, and is left alone.
pub fn label_for_containers(dir: &Path) -> io::Result<()> {
    if lgetxattr(dir, ATTRIBUTE, &mut [0u8; 256]).is_ok() { label(dir) } else { Ok(()) }
}

/// A folder is labelled before it is listed, so a file that the keeper creates meanwhile is not missed.
fn label(path: &Path) -> io::Result<()> {
    lsetxattr(path, ATTRIBUTE, CONTAINER_FILE, XattrFlags::empty())?;
    if fs::symlink_metadata(path)?.is_dir() {
        for entry in fs::read_dir(path)? {
            match label(&entry?.path()) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }
    Ok(())
}
