//! The result of a check, and how it is printed. Scripts read `-o json`, so its field names, checks and reasons must
//! not change.

use console::Style;
use serde::Serialize;

use crate::terminal::{plain, table, text};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Check {
    Chart,
    Operator,
    Webhook,
    Scheduler,
    Nodes,
    Plugin,
    Driver,
    OtherPlugin,
    Mps,
    Gpus,
    Shares,
    Workload,
    Pod,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Outcome {
    Ok,
    Warning,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: Check,
    pub status: Outcome,
    /// The cause in one word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl Check {
    pub fn ok(self, message: impl Into<String>) -> Finding {
        Finding { check: self, status: Outcome::Ok, reason: None, message: message.into(), cure: None }
    }

    pub fn skipped(self, message: impl Into<String>) -> Finding {
        Finding { status: Outcome::Skipped, ..self.ok(message) }
    }

    pub fn failed(self, reason: &str, message: impl Into<String>, cure: impl Into<String>) -> Finding {
        Finding { status: Outcome::Failed, reason: Some(reason.into()), cure: Some(cure.into()), ..self.ok(message) }
    }

    pub fn warning(self, reason: &str, message: impl Into<String>, cure: impl Into<String>) -> Finding {
        Finding { status: Outcome::Warning, ..self.failed(reason, message, cure) }
    }
}

pub fn draw(findings: &[Finding]) -> String {
    let mut rows = Vec::new();
    for Finding { check, status, message, cure, .. } in findings {
        let (word, style) = match status {
            Outcome::Ok => ("ok", Style::new().green()),
            Outcome::Warning => ("WARN", Style::new().yellow()),
            Outcome::Failed => ("FAIL", Style::new().red().bold()),
            Outcome::Skipped => ("skip", Style::new().dim()),
        };
        rows.push(vec![text(word, &style), format!("{check:?}"), plain(message)]);
        rows.extend(cure.iter().map(|cure| vec![String::new(), String::new(), plain(&format!("Cure: {cure}"))]));
    }
    let count = |status| findings.iter().filter(|finding| finding.status == status).count();
    let [failed, warned, skipped] = [Outcome::Failed, Outcome::Warning, Outcome::Skipped].map(count);
    format!("{}\n{failed} failed, {warned} warned, {skipped} skipped.\n", table(&rows))
}
