//! `--snapshot`: the client copies a git work tree, and has the job run in the copy.
//!
//! ```text
//! WORK_TREE/.berth-snapshots/        or BERTH_SNAPSHOT_DIR
//!   .gitignore                       so that git does not see the folder
//!   NAME.berth-partial/              a copy that is being made, and that no job knows of
//!   NAME/                            the copied files, and links to ignored folders and large files
//!     .git/                          a repository that borrows the work tree's objects
//!       berth-manifest               what Berth put here, and so may remove
//! ```

mod contents;
mod expiry;
mod git;
mod manifest;
mod redirect;
mod settings;
mod take;

pub use take::Snapshot;
