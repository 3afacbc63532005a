//! Refuses to start an MPS daemon that is too old, whose own message would be "Cannot find MPS control daemon process".
//!
//! The keeper does not load NVML, and old MPS programs have no option that prints their version. They do hold it as a
//! C string.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
};

use gpushare_api::driver::{Support, too_old};

use crate::driver::Driver;

pub fn check(driver: &Driver) -> anyhow::Result<()> {
    match embedded_version(BufReader::new(File::open(driver.mps_control_path())?))? {
        Some(version) if Support::of(&version) == Support::TooOld => anyhow::bail!(too_old(&version)),
        _ => Ok(()),
    }
}

/// The highest string that has the form of a driver's version, such as `550.163.01` or `555.58`.
///
/// The program is read piece by piece: the allocator would keep a buffer of its whole size for each daemon's thread.
fn embedded_version(mut program: impl BufRead) -> io::Result<Option<String>> {
    let is_number = |part: &str| (2..=3).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit());
    let (mut highest, mut string) = (None, Vec::new());
    while program.read_until(0, &mut string)? > 0 {
        if let [bytes @ .., 0] = &string[..]
            && let [_, _, _, b'.', ..] = bytes
            && let Ok(text) = str::from_utf8(bytes)
            && text.len() <= 11
            && text.split('.').all(is_number)
        {
            highest = highest.max(Some(text.to_owned()));
        }
        string.clear();
    }
    Ok(highest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_string_in_the_form_of_a_version_counts() {
        let version = |program: &[u8]| embedded_version(program).unwrap();
        assert_eq!(version(b"\x7fELF\x00GLIBC_2.17\x00550.163.01\x00127.0.0.1\x00"), Some("550.163.01".into()));
        assert_eq!(version(b"\x00100.00\x00580.82\x00"), Some("580.82".into()));
        assert_eq!(version(b"\x00since 535.54\x00535.\x00535.54a\x00"), None);
    }
}
