//! Prints tables, JSON and YAML. Text from the cluster is printed only through [`text`] or [`Format::write`], which
//! escape anything that a terminal would interpret.

use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use console::{Style, measure_text_width};
use serde::Serialize;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

impl Format {
    pub fn write(self, report: &impl Serialize) -> Result<String> {
        let data = match self {
            Self::Json => serde_json::to_string_pretty(report)? + "\n",
            Self::Yaml => format!("---\n{}", serde_saphyr::to_string(report)?),
        };
        // Both formats let through some characters that a terminal obeys, such as those that reverse a line.
        Ok(escape(&data, |c| match (c, self) {
            ('\n', _) => c.into(),
            (_, Self::Json) => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
            (_, Self::Yaml) => format!("\\U{:08x}", u32::from(c)),
        }))
    }
}

/// Replaces the characters that a terminal would obey or hide.
fn escape(raw: &str, replace: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(raw.len());
    for c in raw.chars() {
        if c.is_ascii_graphic() || c.escape_debug().len() == 1 { safe.push(c) } else { safe += &replace(c) }
    }
    safe
}

/// One line of printable text, in a style that shows only on a terminal that wants colour.
pub fn text(raw: &str, style: &Style) -> String {
    style.apply_to(escape(raw, |c| if c.is_whitespace() { " ".into() } else { c.escape_debug().collect() })).to_string()
}

pub fn plain(raw: &str) -> String {
    text(raw, &Style::new())
}

/// An error with its causes, as one line.
pub fn explain(error: &anyhow::Error) -> String {
    plain(&format!("{error:#}"))
}

/// Lines with aligned columns, from cells that are already [`text`].
pub fn table(rows: &[Vec<String>]) -> String {
    let widest = |column| rows.iter().filter_map(|row| row.get(column)).map(|c: &String| measure_text_width(c)).max();
    let widths: Vec<_> = (0..).map_while(widest).collect();
    let line = |row: &Vec<String>| {
        let padded =
            row.iter().zip(&widths).map(|(cell, w)| cell.clone() + &" ".repeat(w + 2 - measure_text_width(cell)));
        padded.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Returns false if the reader has closed the pipe, as `head` does.
pub fn print(output: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(output.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

/// Prints one line about work in progress. With `-o` it goes to standard error, so that the output is only data.
pub fn progress(line: &str, format: Option<Format>) -> Result<()> {
    match format {
        Some(_) => eprintln!("{}", plain(line)),
        None => drop(print(&(plain(line) + "\n"))?),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\u{9b}b\r\n\u{202e}\x7f\"é\\ 模型";

    #[test]
    fn text_cannot_steer_the_terminal() {
        assert_eq!(plain(HOSTILE), r#"a\u{1b}[2J\u{9b}b  \u{202e}\u{7f}"é\ 模型"#);
    }

    #[test]
    fn data_keeps_its_value_and_holds_no_control_character() {
        let (json, yaml) = (Format::Json.write(&[HOSTILE]).unwrap(), Format::Yaml.write(&[HOSTILE]).unwrap());
        assert_eq!(serde_json::from_str::<Vec<String>>(&json).unwrap(), [HOSTILE]);
        assert_eq!(serde_saphyr::from_str::<Vec<String>>(&yaml).unwrap(), [HOSTILE]);
        assert!(!(json + &yaml).contains(|c: char| c.is_control() && c != '\n' || c == '\u{202e}'));
    }

    #[test]
    fn columns_line_up_whatever_their_colour_and_script() {
        let red = text("ab", &Style::new().red().force_styling(true));
        let drawn = table(&[vec![red, "x".into()], vec!["模型".into(), "y".into()]]);
        assert_eq!(console::strip_ansi_codes(&drawn), "ab    x\n模型  y\n");
    }
}
