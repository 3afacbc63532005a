//! Matches a share's `gpuModels` against a GPU's model name, by whole words and in any letter case.

/// The name in upper case, with one space around each word. A substring of that is a run of whole words.
pub fn normalize(model: &str) -> String {
    let words = model.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.fold(" ".into(), |text, word| text + &word.to_uppercase() + " ")
}

/// Whether `model` is one of those `wanted`; an empty list accepts any. Both have been through [`normalize`].
pub fn matches(wanted: &[String], model: &str) -> bool {
    wanted.is_empty() || wanted.iter().any(|wanted| model.contains(wanted))
}
