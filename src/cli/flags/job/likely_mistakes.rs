//! Jobs that are valid, and most likely not what was meant.

use crate::model::{JobSpec, OsText};

/// Each names what will happen, and the remedy.
pub fn in_spec(spec: &JobSpec) -> impl Iterator<Item = &'static str> {
    let task = &spec.task;
    let is_number = |word: &OsText| !word.0.is_empty() && word.0.iter().all(u8::is_ascii_digit);
    let has_braces = |path: &OsText| path.0.windows(2).any(|pair| pair == b"{}");
    let mut output_paths = task.output_file.iter().chain(&task.error_file);
    let mistakes = [
        (
            task.command.first().is_some_and(is_number) && task.image.is_none(),
            "the command is a number; separate several jobs with commas, as in --after 1,2",
        ),
        (
            !spec.items.is_empty() && output_paths.any(has_braces),
            "{} is replaced only in the command; use %t to give each task a file of its own",
        ),
    ];
    mistakes.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
}
