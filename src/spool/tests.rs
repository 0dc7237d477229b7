use std::{fs::File, io::Write, path::Path};

use super::{journal::Journal, layout::JOURNAL, *};
use crate::model::{AttemptId, Offsets, Outcome, Stream, TaskState, Time, Update};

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
        writer.write(now, Time(0));
        rest = later;
    }
    writer.finish();
    dir
}

fn read_from(dir: &Path, mut from: u64) -> String {
    let mut text = String::new();
    while let [Some(piece), None] = read_pieces(dir, Offsets([from, 0]), false).unwrap() {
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

/// The time of each byte from `from` on.
fn times_from(dir: &Path, mut from: u64) -> Vec<Option<i64>> {
    let mut times = Vec::new();
    while let [Some(piece), None] = read_pieces(dir, Offsets([from, 0]), true).unwrap() {
        from = piece.offset + piece.data.len() as u64;
        for offset in piece.offset..from {
            let covering = piece.times.partition_point(|write| write.offset <= offset);
            times.push(piece.times[..covering].last().map(|write| write.time.0));
        }
    }
    times
}

#[test]
fn each_byte_has_the_time_of_its_write_across_pieces_and_segments() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = SegmentWriter::new(dir.path(), Stream::Stdout, 8 * 100_000);
    for time in 0..7000 {
        writer.write(&[b'x'; 20], Time(time));
    }
    for from in [0, 19, 20, 99_999, 100_000, 139_999] {
        let expected = (from..140_000).map(|offset| Some(offset / 20));
        assert!(times_from(dir.path(), from as u64).into_iter().eq(expected), "from {from}");
    }
}

#[test]
fn the_times_of_tiny_writes_take_little_room_and_stay_within_a_second() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = SegmentWriter::new(dir.path(), Stream::Stdout, 1 << 20);
    for time in 0..20_000 {
        writer.write(b".", Time(time));
    }
    assert!(dir.path().join("stdout.0.times").metadata().unwrap().len() < 25_000);
    for (written, stored) in (0..).zip(times_from(dir.path(), 0)) {
        assert!((0..1000).contains(&(written - stored.unwrap())));
    }
}

#[test]
fn times_go_with_their_segment_and_output_reads_without_them() {
    let dir = store(b"abcdefghijklmnopqrstuvwxyz", 16);
    assert_eq!(dir.path().read_dir().unwrap().count(), 2 * 8);
    std::fs::remove_file(dir.path().join("stdout.0.times")).unwrap();
    assert_eq!(times_from(dir.path(), 0)[..4], [None, None, Some(0), Some(0)]);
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
