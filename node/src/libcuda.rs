//! Finds out whether a process has loaded a `libcuda` that is newer than the node's driver.
//!
//! Many of NVIDIA's images carry such a forward-compatible library. It works without MPS. Under MPS it hangs as it
//! starts CUDA, and the daemon then answers no one until that process is gone.

/// The version of the `libcuda` in `/proc/PID/maps`, from its file name: `libcuda.so.595.45.04`.
pub fn loaded_version(maps: &str) -> Option<&str> {
    maps.lines()
        .find_map(|line| line.rsplit_once("/libcuda.so.")?.1.split(' ').next().filter(|text| text.contains('.')))
}

/// Only branches are compared, such as 595 and 580: forward compatibility is between branches.
pub fn is_newer(libcuda: &str, driver: &str) -> bool {
    let branch = |version: &str| version.split('.').next()?.parse::<u32>().ok();
    branch(libcuda).zip(branch(driver)).is_some_and(|(libcuda, driver)| libcuda > driver)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_read_from_the_mapped_files_name() {
        let maps = |file: &str| {
            format!("7f00-7f01 r--p 0 fe:00 7 /lib/libcudart.so.13.0.1\n7f10-7f11 r-xp 0 fe:00 9 {file}\n")
        };
        assert_eq!(loaded_version(&maps("/usr/local/cuda/compat/libcuda.so.595.45.04")), Some("595.45.04"));
        assert_eq!(loaded_version(&maps("/lib/libcuda.so.580.178.04 (deleted)")), Some("580.178.04"));
        assert_eq!(loaded_version(&maps("/lib/libcuda.so.1")), None);
        assert_eq!(loaded_version(&maps("[heap]")), None);
    }

    #[test]
    fn only_a_later_branch_is_newer() {
        let newer =
            ["595.45.04", "1000.1", "580.200.01", "580.178.04", "575.57.08", "x.1"].map(|v| is_newer(v, "580.178.04"));
        assert_eq!(newer, [true, true, false, false, false, false]);
    }
}
