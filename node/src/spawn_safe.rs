//! Copies the preload library and the Python package of `spawn-safe/` to where containers can mount them. They let
//! forked Python processes use CUDA, and size inference engines to the share.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::{Path, PathBuf},
};

/// Every file below `root/dir`, relative to `root`, in a fixed order.
fn files(root: &Path, dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(root.join(dir))? {
        let path = dir.join(entry?.file_name());
        if root.join(&path).is_dir() {
            found.extend(files(root, &path)?);
        } else {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// Copies `source` into a folder of `store` that is named after its content, and returns that folder. Files that are
/// there already stay as they are.
///
/// A pod keeps the copy that it started with: an upgrade never changes modules under a running Python.
pub fn install(source: &Path, store: &Path) -> io::Result<PathBuf> {
    let files = files(source, Path::new(""))?;
    let mut content = DefaultHasher::new();
    for file in &files {
        (file, fs::read(source.join(file))?).hash(&mut content);
    }
    let target = store.join(format!("{:016x}", content.finish()));
    // The folder is filled in place: a container may have mounted it while it was empty.
    for file in files.iter().filter(|file| !target.join(file).exists()) {
        let (to, draft) = (target.join(file), target.with_extension("partial"));
        fs::create_dir_all(to.parent().unwrap_or(&target))?;
        fs::copy(source.join(file), &draft)?;
        File::open(&draft)?.sync_all()?;
        fs::rename(draft, to)?;
    }
    Ok(target)
}

/// The path of every file in a folder that [`install`] returned.
pub fn installed_files(target: &Path) -> io::Result<Vec<PathBuf>> {
    files(Path::new(""), target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_version_leaves_the_old_one_as_it_was() {
        let (source, store) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::create_dir(source.path().join("python")).unwrap();
        let release = |text| {
            fs::write(source.path().join("python/a.py"), text).unwrap();
            install(source.path(), store.path()).unwrap()
        };
        let (old, new) = (release("old"), release("new"));
        assert_eq!(fs::read_to_string(old.join("python/a.py")).unwrap(), "old");
        assert_eq!(fs::read_to_string(new.join("python/a.py")).unwrap(), "new");
        assert_eq!(release("old"), old);
    }
}
