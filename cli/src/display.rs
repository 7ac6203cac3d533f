//! Formats lock participants as a table or as JSON. Node names and data are escaped, so that they
//! cannot send control sequences to the terminal.

use std::fmt::Write;
use std::time::Duration;

use zk_curator_recipes::{LockKind, Participant};

const COLUMN_COUNT: usize = 7;
const MAX_DISPLAYED_CHARS: usize = 60;

/// Converts `data` to text, truncates the text to `MAX_DISPLAYED_CHARS`, and escapes backslashes
/// and non-printable characters.
pub fn escape_data(data: &[u8]) -> String {
    let text = String::from_utf8_lossy(data);
    let escaped_chars = text.chars().take(MAX_DISPLAYED_CHARS).map(|character| {
        if "\"'".contains(character) {
            character.into()
        } else {
            character.escape_debug().to_string()
        }
    });
    escaped_chars
        .chain(text.chars().nth(MAX_DISPLAYED_CHARS).map(|_| "…".into()))
        .collect()
}

fn describe_kind(participant: &Participant, path: &str) -> &'static str {
    match participant.name.kind() {
        // A semaphore's nodes are grandchildren of `path`, not children.
        _ if zk_curator_recipes::path::split(&participant.path).0 != path => "lease",
        LockKind::Read => "read",
        LockKind::Write => "write",
        LockKind::Latch => "latch",
        _ => "mutex",
    }
}

fn describe_state(participant: &Participant) -> &'static str {
    if participant.is_holder {
        "holder"
    } else {
        "waiter"
    }
}

fn compute_age(participant: &Participant) -> Duration {
    Duration::from_secs(participant.since.elapsed().unwrap_or_default().as_secs())
}

pub fn format_table(queue: &[Participant], path: &str) -> String {
    let build_row = |participant: &Participant| {
        let age = humantime::format_duration(compute_age(participant)).to_string();
        let name = participant.name.as_str().escape_debug().to_string();
        [
            describe_state(participant).into(),
            describe_kind(participant, path).into(),
            participant.token.to_string(),
            participant.session_id.to_string(),
            age,
            name,
            escape_data(&participant.data),
        ]
    };
    let header = ["STATE", "KIND", "TOKEN", "SESSION", "AGE", "NODE", "DATA"].map(String::from);
    let rows: Vec<_> = [header]
        .into_iter()
        .chain(queue.iter().map(build_row))
        .collect();
    let column_widths: [_; COLUMN_COUNT] = std::array::from_fn(|column_index| {
        rows.iter()
            .map(|row| row[column_index].chars().count())
            .max()
            .unwrap_or(0)
    });
    let format_row = |row: &[String; COLUMN_COUNT]| {
        let cells: Vec<_> = row
            .iter()
            .zip(column_widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(format_row).collect::<Vec<_>>().join("\n")
}

pub fn format_json(queue: &[Participant], path: &str) -> String {
    let build_object = |participant: &Participant| {
        serde_json::json!({
            "state": describe_state(participant),
            "kind": describe_kind(participant, path),
            "token": i64::from(participant.token),
            "session": participant.session_id.to_string(),
            "age_seconds": compute_age(participant).as_secs(),
            "node": participant.name.as_str(),
            "data": participant.id(),
        })
    };
    let json = queue
        .iter()
        .map(build_object)
        .collect::<serde_json::Value>()
        .to_string();
    // JSON does not escape DEL or the C1 control characters, which some terminals interpret, so
    // escape every code unit from DEL upward.
    json.encode_utf16()
        .fold(String::new(), |mut ascii_json, code_unit| {
            match u8::try_from(code_unit) {
                Ok(byte @ ..0x7f) => ascii_json.push(byte.into()),
                _ => drop(write!(ascii_json, "\\u{code_unit:04x}")),
            }
            ascii_json
        })
}
