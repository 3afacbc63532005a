//! Matches the models that a pod accepts against a GPU's model name, by whole words and in any letter case.

use crate::names::MODEL_LABEL_PREFIX;

/// The longest name that a label may have after its prefix.
const MAX_LABEL_NAME: usize = 63;

/// The node label that stands for a model, such as `model.gpushare.dev/NVIDIA-L4`.
pub fn label(model: &str) -> Option<String> {
    let words: Vec<_> = model.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let name: String = words.join("-").chars().take(MAX_LABEL_NAME).collect();
    (!name.is_empty()).then(|| format!("{MODEL_LABEL_PREFIX}{}", name.trim_end_matches('-')))
}

/// The name in upper case, with one space around each word. A substring of that is a run of whole words.
pub fn normalize(model: &str) -> String {
    let words = model.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.fold(" ".into(), |text, word| text + &word.to_uppercase() + " ")
}

/// Whether `model` is one of those `wanted`; an empty list accepts any. Both have been through [`normalize`].
pub fn matches(wanted: &[String], model: &str) -> bool {
    wanted.is_empty() || wanted.iter().any(|wanted| model.contains(wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_valid_whatever_the_model_is_called() {
        assert_eq!(label("NVIDIA A100-SXM4-80GB (x)").unwrap(), "model.gpushare.dev/NVIDIA-A100-SXM4-80GB-x");
        assert_eq!(label(&format!("{} b", "a".repeat(62))).unwrap(), format!("model.gpushare.dev/{}", "a".repeat(62)));
        assert_eq!(label("é /"), None);
    }
}
