//! The result of one check.

use std::fmt::Display;

use serde::Serialize;

use crate::cli::output::print::split_help;

const DEFAULT_REMEDY: &str =
    "mend that cause, or report it with the output of `berth doctor --json`";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Ok,
    Warning,
    Failed,
    /// The check did not run, because something that it needs is missing.
    Skipped,
}

#[derive(Serialize)]
pub struct Finding {
    pub status: Status,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn ok(detail: impl Into<String>) -> Self {
        Self { status: Status::Ok, detail: detail.into(), remedy: None }
    }

    pub fn skipped(missing: &str) -> Self {
        Self { status: Status::Skipped, ..Self::ok(format!("needs {missing}")) }
    }

    pub fn failed(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Failed, detail: detail.into(), remedy: Some(remedy.into()) }
    }

    pub fn warning(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::failed(detail, remedy).into_warning()
    }

    /// A failure whose remedy is the error's `help:` line.
    pub fn from_error(error: impl Display) -> Self {
        let message = format!("{error:#}");
        let (detail, remedy) = split_help(&message);
        Self::failed(detail, remedy.unwrap_or(DEFAULT_REMEDY))
    }

    pub fn from_result(result: anyhow::Result<String>) -> Self {
        result.map_or_else(Self::from_error, Self::ok)
    }

    pub fn into_warning(self) -> Self {
        Self { status: Status::Warning, ..self }
    }
}
