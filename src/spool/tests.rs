use std::{fs::File, io::Write, path::Path};

use super::{journal::Journal, layout::JOURNAL, *};
use crate::model::{AttemptId, Outcome, Stream, TaskState, Time, Update};

fn store(bytes: &[u8], cap: u64) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = SegmentWriter::new(dir.path(), Stream::Stdout, cap);
    let mut rest = bytes;
    while !rest.is_empty() {
        while writer.surplus_segment_end().is_some() {
            writer.retire_surplus_segment();
            writer.delete_retired(u64::MAX);
        }
        let (now, later) = rest.split_at(rest.len().min(writer.room_in_segment()).min(3));
        writer.write(now);
        rest = later;
    }
    writer.finish();
    dir
}

fn read_from(dir: &Path, mut from: u64) -> String {
    let mut text = String::new();
    while let [Some(piece), None] = read_pieces(dir, crate::model::Offsets([from, 0])).unwrap() {
        if piece.offset > from {
            text += &format!("<{}>", piece.offset - from);
        }
        text += str::from_utf8(&piece.data).unwrap();
        from = piece.offset + piece.data.len() as u64;
    }
    text
}

#[test]
fn output_within_the_cap_is_whole_from_any_offset() {
    let text = "abcdefghijklmnopqrstuvwxyzABCDEF";
    let dir = store(text.as_bytes(), 32);
    for from in 0..=text.len() {
        assert_eq!(read_from(dir.path(), from as u64), text[from..]);
    }
}

#[test]
fn output_past_the_cap_keeps_both_ends_and_counts_the_gap() {
    let dir = store(b"abcdefghijklmnopqrstuvwxyz", 16);
    assert_eq!(read_from(dir.path(), 0), "abcd<10>opqrstuvwxyz");
    assert_eq!(read_from(dir.path(), 7), "<7>opqrstuvwxyz");
}

#[test]
fn the_last_lines_are_those_that_tail_would_print() {
    for (text, lines, expected) in [
        ("one\ntwo\nthree\n", 2, "two\nthree\n"),
        ("one\ntwo\nthree", 1, "three"),
        ("one\n\n\n", 2, "\n\n"),
        ("one\ntwo\n", 5, "one\ntwo\n"),
        ("one\n", 0, ""),
        ("", 1, ""),
    ] {
        let dir = store(text.as_bytes(), 32);
        let from = start_of_last_lines(dir.path(), Stream::Stdout, lines).unwrap();
        assert_eq!(read_from(dir.path(), from), expected, "{text:?}");
    }
}

fn update(state: TaskState) -> Update {
    Update {
        uuid: uuid::Uuid::new_v4(),
        attempt: AttemptId(uuid::Uuid::nil()),
        state,
        time: Time(1),
        outcome: Outcome::default(),
        usage: None,
        gpus: Vec::new(),
    }
}

fn append_to_journal(dir: &Path, text: &str) {
    let mut file = File::options().append(true).open(dir.join(JOURNAL)).unwrap();
    file.write_all(text.as_bytes()).unwrap();
}

#[test]
fn a_torn_last_update_is_dropped_and_written_over() {
    let dir = tempfile::tempdir().unwrap();
    let first = update(TaskState::Starting);
    let last = update(TaskState::Failed);
    Journal::open(dir.path()).unwrap().append(&first).unwrap();
    append_to_journal(dir.path(), &format!("{{\"uuid\":\"{}", "f".repeat(500)));
    assert_eq!(journal::read(dir.path()).unwrap(), std::slice::from_ref(&first));
    Journal::open(dir.path()).unwrap().append(&last).unwrap();
    assert_eq!(journal::read(dir.path()).unwrap(), [first, last]);
}

#[test]
fn a_damaged_update_is_reported_by_file_name() {
    let dir = tempfile::tempdir().unwrap();
    Journal::open(dir.path()).unwrap().append(&update(TaskState::Starting)).unwrap();
    append_to_journal(dir.path(), "nonsense\n");
    let error = journal::read(dir.path()).unwrap_err().to_string();
    assert!(error.contains("updates.jsonl is damaged"), "{error}");
}
