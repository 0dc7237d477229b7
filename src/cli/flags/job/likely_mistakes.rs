//! Jobs that are valid, and most likely not what was meant.

use std::{ffi::OsStr, fs::File, io::Read, os::unix::ffi::OsStrExt, path::Path};

use crate::model::{JobSpec, OsText};

const HEADER_BYTES: u64 = 8192;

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
        (
            task.image.is_none()
                && task.command.iter().take(2).any(|word| has_slurm_header(&task.workdir, word)),
            "the script has #SBATCH lines, which only sbatch reads; use `berth slurm sbatch`",
        ),
    ];
    mistakes.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
}

/// Only a name that ends as a script's does is opened, so that no other submission waits for a disk.
fn has_slurm_header(workdir: &OsText, word: &OsText) -> bool {
    let path = Path::new(OsStr::from_bytes(&workdir.0)).join(OsStr::from_bytes(&word.0));
    let is_script = |ending: &OsStr| ["sh", "bash", "slurm", "sbatch"].iter().any(|e| ending == *e);
    let mut start = Vec::new();
    path.extension().is_some_and(is_script)
        && path.is_file()
        && File::open(path).and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut start)).is_ok()
        && start.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"#SBATCH"))
}
