//! The mounts that give a container the driver with no help from NVIDIA's toolkit.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use gpushare_node::driver::Driver;

/// Where CUDA images look for a mounted driver.
const DRIVER_MOUNT: &str = "/usr/local/nvidia";
/// No hook updates the image's `ld.so.cache`. Without it the loader searches the first of these on Debian and Ubuntu,
/// and the second on other systems. Triton searches only `LD_LIBRARY_PATH`, which in CUDA images has the third.
const LIBRARY_DIRS: [&str; 3] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/local/nvidia/lib64"];
/// How the names of the libraries for compute and video begin.
const LIBRARIES: [&str; 11] = [
    "libcuda.",
    "libcudadebugger.",
    "libnvcuvid.",
    "libnvidia-encode.",
    "libnvidia-gpucomp.",
    "libnvidia-ml.",
    "libnvidia-nvvm",
    "libnvidia-opencl.",
    "libnvidia-opticalflow.",
    "libnvidia-ptxjitcompiler.",
    "libnvidia-tileiras.",
];

/// The node's path for each path in the container.
pub type Mounts = BTreeMap<PathBuf, PathBuf>;

/// The driver's folder if it has one of its own, and otherwise its files one by one.
pub fn of(driver: &Driver) -> io::Result<Mounts> {
    if driver.has_own_folder {
        return Ok([(DRIVER_MOUNT.into(), driver.root.clone())].into());
    }
    let mut mounts = library_mounts(&driver.libraries(|name| LIBRARIES.iter().any(|start| name.starts_with(start)))?);
    mounts.extend(driver.program("nvidia-smi").map(|file| ("/usr/bin/nvidia-smi".into(), file)));
    Ok(mounts)
}

/// Each library is mounted under the name that programs load, which is its shortest with a version. `libcuda.so` is
/// added for programs that compile kernels and link them.
fn library_mounts(libraries: &BTreeMap<String, PathBuf>) -> Mounts {
    let is_loaded = |name: &str, file| {
        let shorter = |(other, same): (&String, _)| same == file && other.contains(".so.") && other.len() < name.len();
        name == "libcuda.so" || (name.contains(".so.") && !libraries.iter().any(shorter))
    };
    let loaded = libraries.iter().filter(|(name, file)| is_loaded(name, *file));
    loaded.flat_map(|(name, file)| LIBRARY_DIRS.map(|dir| (Path::new(dir).join(name), file.clone()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_library_is_mounted_under_the_name_that_programs_load() {
        let libraries = [
            ("libcuda.so", "cuda"),
            ("libcuda.so.1", "cuda"),
            ("libcuda.so.580.82", "cuda"),
            ("libnvidia-gpucomp.so.580.82", "gpucomp"),
            ("libnvidia-nvvm.so", "nvvm"),
            ("libnvidia-nvvm.so.4", "nvvm"),
            ("libnvidia-nvvm.so.580.82", "nvvm"),
        ];
        let mounts = library_mounts(&libraries.map(|(name, file)| (name.into(), file.into())).into());
        let names: Vec<_> = mounts.keys().filter_map(|path| path.strip_prefix("/usr/lib64").ok()?.to_str()).collect();
        assert_eq!(names, ["libcuda.so", "libcuda.so.1", "libnvidia-gpucomp.so.580.82", "libnvidia-nvvm.so.4"]);
    }
}
