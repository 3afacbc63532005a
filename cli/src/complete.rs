//! Answers kubectl, which completes a plugin's arguments by running [`PROGRAM`] with the words typed so far.

use std::time::Duration;

use anyhow::Result;
use clap::{Arg, CommandFactory, Parser};
use gpushare_api::GpuNode;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use tokio::time::timeout;

use crate::{
    arguments::{Arguments, Command},
    cluster::{Cluster, Connection, Listed, all},
    doctor, gpu,
    terminal::plain,
};

pub const PROGRAM: &str = "kubectl_complete-gpushare";
const TIMEOUT: Duration = Duration::from_secs(5);
/// The last line of an answer says whether the shell may offer file names.
const FILES: &str = ":0\n";
const NO_FILES: &str = ":4\n";
/// Nor may it add a space, since the word goes on.
const NO_SPACE: &str = ":6\n";

#[derive(Debug, PartialEq)]
enum Wanted {
    Words(Vec<String>),
    /// A value for the argument with this id.
    Value(String),
}

/// What can follow the `typed` words, and how many of those make a command line without it.
fn wanted(typed: &[String], current: &str) -> (Wanted, usize) {
    let mut root = Arguments::command();
    root.build();
    let (mut command, mut open, mut positionals) = (&root, None::<&Arg>, 0);
    for word in typed {
        if open.take().is_some() {
        } else if word.starts_with('-') {
            let takes_next = |arg: &Arg| word.ends_with('=') || !arg.is_require_equals_set();
            let mut with_values = command.get_arguments().filter(|arg| arg.get_action().takes_values());
            open = with_values.find(|arg| takes_next(arg) && flags(arg).any(|f| f == word.trim_end_matches('=')));
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
        } else {
            positionals += 1;
        }
    }
    let wanted = match open.or(command.get_positionals().nth(positionals)) {
        _ if open.is_none() && current.starts_with('-') => {
            Wanted::Words(command.get_arguments().flat_map(flags).collect())
        }
        Some(arg) if arg.get_possible_values().is_empty() => Wanted::Value(arg.get_id().to_string()),
        Some(arg) => Wanted::Words(arg.get_possible_values().iter().map(|value| value.get_name().into()).collect()),
        None => Wanted::Words(command.get_subcommands().map(|command| command.get_name().into()).collect()),
    };
    (wanted, typed.len() - usize::from(open.is_some()))
}

fn flags(arg: &Arg) -> impl Iterator<Item = String> {
    arg.get_long().map(|long| format!("--{long}")).into_iter().chain(arg.get_short().map(|short| format!("-{short}")))
}

fn names<K: ResourceExt>(seen: Listed<K>) -> Vec<String> {
    seen.iter().flatten().map(K::name_any).collect()
}

/// Names from the kubeconfig and the cluster that the `typed` words choose.
async fn look_up(id: &str, typed: &[String], current: &str) -> Result<Vec<String>> {
    let parse = |more: &[&str]| {
        Arguments::try_parse_from([PROGRAM].into_iter().chain(typed.iter().map(String::as_str)).chain(more.to_vec()))
    };
    // The line may still lack its command, or arguments that the command requires.
    let endings: [&[&str]; 4] = [&["top"], &["node/0"], &["--for=any"], &["node/0", "--for=any"]];
    let Arguments { connection, command, .. } =
        endings.into_iter().fold(parse(&[]), |parsed, more| parsed.or_else(|_| parse(more)))?;
    if let (Command::Doctor(options), "object" | "name") = (command, id) {
        return objects(connection, options.object.as_deref(), current).await;
    }
    Ok(match id {
        "context" => connection.kubeconfig()?.contexts.into_iter().map(|named| named.name).collect(),
        "cluster" => connection.kubeconfig()?.clusters.into_iter().map(|named| named.name).collect(),
        "user" => connection.kubeconfig()?.auth_infos.into_iter().map(|named| named.name).collect(),
        "namespace" | "reserved_for" | "node" | "gpu" => {
            let cluster = Cluster::connect(connection).await?;
            match id {
                "gpu" => {
                    let nodes = cluster.list(cluster.all_objects::<GpuNode>(), all()).await?;
                    nodes.iter().flatten().flat_map(gpu::names).collect()
                }
                "namespace" | "reserved_for" => names(cluster.list(cluster.all_objects::<Namespace>(), all()).await?),
                _ => names(cluster.list(cluster.all_objects::<GpuNode>(), all()).await?),
            }
        }
        _ => Vec::new(),
    })
}

/// What `doctor` can check: the names of the `kind` in the word before, those after `KIND/`, or pods and kinds.
async fn objects(connection: Connection, kind: Option<&str>, current: &str) -> Result<Vec<String>> {
    let (typed_kind, prefix) = match (kind, current.split_once('/')) {
        (Some(kind), _) => (kind, String::new()),
        (None, Some((kind, _))) => (kind, format!("{kind}/")),
        (None, None) => ("pod", String::new()),
    };
    let Some(built_in) = doctor::built_in_kind(typed_kind) else { return Ok(Vec::new()) };
    let names = doctor::names_of(&Cluster::connect(connection).await?, built_in).await?;
    let offers_kinds = kind.is_none() && prefix.is_empty() && !current.is_empty();
    let kinds = doctor::KINDS.iter().filter(|_| offers_kinds).map(|(kind, _)| kind.to_lowercase() + "/");
    Ok(names.iter().map(|name| format!("{prefix}{name}")).chain(kinds).collect())
}

pub async fn for_kubectl(mut typed: Vec<String>) -> String {
    let mut current = typed.pop().unwrap_or_default();
    if let Some((flag, value)) = current.clone().split_once('=').filter(|_| current.starts_with('-')) {
        typed.push(format!("{flag}="));
        current = value.into();
    }
    let candidates = match wanted(&typed, &current) {
        (Wanted::Words(words), _) => words,
        (Wanted::Value(id), _) if id == "kubeconfig" => return FILES.into(),
        // An error in the middle of someone's typing would be worse than no answer.
        (Wanted::Value(id), complete) => timeout(TIMEOUT, look_up(&id, &typed[..complete], &current))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default(),
    };
    let matching: Vec<_> = candidates.iter().filter(|word| word.starts_with(&current)).collect();
    let directive = if matches!(matching[..], [only] if only.ends_with('/')) { NO_SPACE } else { NO_FILES };
    matching.iter().map(|word| plain(word) + "\n").chain([directive.into()]).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[tokio::test]
    async fn commands_flags_and_fixed_values_need_no_cluster() {
        for (line, answer) in [
            ("", "top\ndoctor\ncordon\nuncordon\ndrain\nreserve\nunreserve\ndefrag\ncompletion\n:4\n"),
            ("-n top do", "doctor\n:4\n"),
            ("top --wa", "--watch\n:4\n"),
            ("doctor --wa", ":4\n"),
            ("top -o ", "json\nyaml\n:4\n"),
            ("top --output=y", "yaml\n:4\n"),
            ("drain --dry-run=s", "server\n:4\n"),
            ("completion z", "zsh\n:4\n"),
            ("doctor web ", ":4\n"),
            ("--kubeconfig ", ":0\n"),
        ] {
            assert_eq!(for_kubectl(words(line)).await, answer, "{line:?}");
        }
    }

    #[test]
    fn names_are_looked_up_with_the_flags_before_them() {
        assert_eq!(wanted(&words("doctor -n team"), ""), (Wanted::Value("object".into()), 3));
        assert_eq!(wanted(&words("cordon --dry-run"), ""), (Wanted::Value("gpu".into()), 2));
        assert_eq!(wanted(&words("top --context c -n"), ""), (Wanted::Value("namespace".into()), 3));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_words_are_read_and_none_is_made_up(
            typed in prop::collection::vec(r"top|doctor|-n|-o|--|-|--context|\PC{0,3}", 0..6),
            current in r"-{0,2}\PC{0,2}",
        ) {
            prop_assert!(wanted(&typed, &current).1 <= typed.len());
        }
    }
}
