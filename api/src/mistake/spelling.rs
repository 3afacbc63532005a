//! Tells which share, label or resource a misspelt name was meant to be.

use crate::names::MEMORY_RESOURCE;

const MAX_LISTED: usize = 8;
/// No valid name of a share is longer.
const MAX_COMPARED: usize = 63;

/// The edits that turn one text into the other, whatever their letter case.
fn distance(one: &str, other: &str) -> usize {
    let letters = |text: &str| -> Vec<u8> { text.bytes().take(MAX_COMPARED).map(|b| b.to_ascii_lowercase()).collect() };
    let other = letters(other);
    let mut row: Vec<_> = (0..=other.len()).collect();
    for letter in letters(one) {
        let mut diagonal = row[0];
        row[0] += 1;
        for (index, own) in other.iter().enumerate() {
            let replaced = diagonal + usize::from(letter != *own);
            diagonal = row[index + 1];
            row[index + 1] = replaced.min(diagonal + 1).min(row[index] + 1);
        }
    }
    row[other.len()]
}

/// Says which shares a namespace has, with the one that is most like `wanted` first.
pub fn existing_shares<'a>(wanted: &str, shares: impl IntoIterator<Item = &'a str>) -> String {
    let mut shares: Vec<_> = shares.into_iter().map(|name| (distance(wanted, name), name)).collect();
    shares.sort_unstable();
    let listed: Vec<_> = shares.iter().take(MAX_LISTED).map(|(_, name)| format!("{name:?}")).collect();
    match shares.len() - listed.len() {
        _ if listed.is_empty() => "it has none".into(),
        0 => format!("it has {}", listed.join(", ")),
        more => format!("it has {} and {more} more", listed.join(", ")),
    }
}

/// The part after the slash, if the part before it is `gpushare.dev` or something like it. The chart's _mistakes.tpl
/// has the same rule as a regular expression.
fn after_our_domain(key: &str) -> Option<&str> {
    let (domain, name) = key.split_once('/')?;
    let first_word = domain.split('.').next()?;
    ["gpushare", "gpu-share"].iter().any(|ours| first_word.eq_ignore_ascii_case(ours)).then_some(name)
}

/// Whether the key is the share label, or a misspelling of it.
pub fn is_like_share_label(key: &str) -> bool {
    after_our_domain(key).is_some_and(|name| distance(name, "share") <= 2 || name.to_lowercase().contains("share"))
}

/// Whether the name is one of gpushare's resources, or a misspelling of one.
pub fn is_like_our_resource(name: &str) -> bool {
    after_our_domain(name).is_some() || name.to_lowercase().ends_with("/memory-gib")
}

/// Which of the two resources that users write a misspelt one stands for.
pub fn meant_resource<'a>(name: &str, whole_gpu_resource: &'a str) -> &'a str {
    let word = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let is_whole = distance(&word, "gpu") <= 1 || word.contains("whole") || word.contains("count");
    if is_whole { whole_gpu_resource } else { MEMORY_RESOURCE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_share_comes_first_and_the_list_is_short() {
        assert_eq!(existing_shares("smal", []), "it has none");
        assert_eq!(existing_shares("SMALL", ["big", "small"]), r#"it has "small", "big""#);
        let many: Vec<_> = (0..100).map(|number| format!("model-{number}")).chain(["tiny".into()]).collect();
        let said = existing_shares("tini", many.iter().map(String::as_str));
        assert!(said.starts_with(r#"it has "tiny", "#) && said.ends_with(" and 93 more"), "{said}");
    }

    #[test]
    fn edits_are_counted() {
        let pairs = [("", "abc"), ("smal", "small"), ("Share", "share"), ("shrae", "share"), ("kitten", "sitting")];
        assert_eq!(pairs.map(|(one, other)| distance(one, other)), [3, 1, 0, 2, 3]);
    }
}
