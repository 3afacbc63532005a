//! Prints `top` once, or again and again.

use std::time::Duration;

use anyhow::Result;
use console::{Style, Term, truncate_str};
use tokio::time::sleep;

use crate::{
    cluster,
    terminal::{self, Format},
};

const MIN_INTERVAL: Duration = Duration::from_millis(500);
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[K";
const CLEAR_BELOW: &str = "\x1b[J";

#[derive(clap::Args)]
pub struct WatchOptions {
    /// Keep it up to date
    #[arg(long, short)]
    watch: bool,
    /// With --watch: the time between two updates
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = cluster::duration)]
    interval: Duration,
}

pub async fn show(
    mut frame: impl AsyncFnMut() -> Result<String>,
    options: &WatchOptions,
    format: Option<Format>,
) -> Result<()> {
    let mut latest = frame().await?;
    let screen = Some(Term::stdout()).filter(|screen| options.watch && format.is_none() && screen.is_term());
    let (mut shown, mut warning) = (String::new(), None::<String>);
    loop {
        let output = match &screen {
            Some(screen) => fit(&(warning.take().unwrap_or_default() + &latest), screen.size()),
            None if options.watch && format.is_none() => format!("{latest}\n"),
            None => latest.clone(),
        };
        if output != shown && !terminal::print(&output)? || !options.watch {
            return Ok(());
        }
        shown = output;
        sleep(options.interval.max(MIN_INTERVAL)).await;
        match frame().await {
            Ok(frame) => latest = frame,
            Err(error) if screen.is_some() => {
                warning = Some(terminal::text(&format!("Out of date: {error:#}"), &Style::new().red()) + "\n");
            }
            Err(error) => eprintln!("warning: {}", terminal::explain(&error)),
        }
    }
}

/// Draws a frame over the last one, cut to the screen so that nothing scrolls.
fn fit(frame: &str, (rows, columns): (u16, u16)) -> String {
    let (mut lines, room) = (Vec::from_iter(frame.lines()), usize::from(rows.max(2)) - 1);
    let more = format!("{} more lines: see --node and --namespace", (lines.len() + 1).saturating_sub(room));
    if lines.len() > room {
        lines.splice(room - 1.., [more.as_str()]);
    }
    let cut = lines.iter().map(|line| format!("{CLEAR_LINE}{}\n", truncate_str(line, columns.max(2).into(), "…")));
    format!("{HOME}{}{CLEAR_BELOW}", cut.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_cut_to_the_screen() {
        let seen = |size| console::strip_ansi_codes(&fit("one\ntwo two\nthree\nfour\n", size)).into_owned();
        assert_eq!(seen((5, 80)), "one\ntwo two\nthree\nfour\n");
        assert_eq!(seen((4, 6)), "one\ntwo t…\n2 mor…\n");
        assert_eq!(seen((0, 0)), "4…\n");
    }
}
