//! Decides which messages to log. Each update from the plugin repeats the earlier notes, which are logged only once.

use std::collections::VecDeque;

use gpushare_api::sidecar::{Message, Readiness};

/// More than one update has.
const MAX_NOTES: usize = 100;

#[derive(Default)]
pub struct LogFilter {
    /// The most recently received is last.
    notes: VecDeque<String>,
    status: Option<String>,
}

impl LogFilter {
    pub fn next_line(&mut self, message: Message) -> Option<String> {
        match message {
            Message::Note(note) => {
                let known = self.notes.iter().position(|old| *old == note).and_then(|place| self.notes.remove(place));
                self.notes.push_back(note.clone());
                self.notes.drain(..self.notes.len().saturating_sub(MAX_NOTES));
                known.is_none().then_some(note)
            }
            Message::Status(readiness, text) => {
                let text = if readiness == Readiness::Unready { format!("the pod is unready: {text}") } else { text };
                (self.status.replace(text.clone()).as_ref() != Some(&text)).then_some(text)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_is_logged_once_and_a_status_at_each_change() {
        let mut log = LogFilter::default();
        let received =
            ["note a", "ready fine", "note a", "ready fine", "note a", "note b", "unready fault", "ready fine"];
        let logged: Vec<_> = received.into_iter().filter_map(|text| log.next_line(Message::parse(text)?)).collect();
        assert_eq!(logged, ["a", "fine", "b", "the pod is unready: fault", "fine"]);
    }
}
