//! Job arrays. Each element is a job of its own.

use std::{collections::BTreeSet, str::FromStr};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    job_id::{ARRAY_TAG, INDEX_TAG},
    values,
    variables::Variables,
};
use crate::model::{JobId, Throttle};

/// As many jobs as one can come after.
pub const MAX_ELEMENTS: usize = 1000;

/// `--array`.
pub struct Array {
    pub indexes: BTreeSet<u32>,
    max_running: Option<u32>,
    step: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Element {
    /// `None` for the first, whose own id it is.
    pub array: Option<JobId>,
    pub index: u32,
}

impl FromStr for Array {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (list, limit) = text.split_once('%').map_or((text, None), |(l, n)| (l, Some(n)));
        let mut indexes = BTreeSet::new();
        let mut step = 1;
        for part in list.trim_matches(['[', ']']).split(',') {
            let (range, every) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = first.parse::<u32>()?..=last.parse()?;
            ensure!(!range.is_empty(), "the range is empty");
            step = values::count(every)?;
            indexes.extend(range.step_by(step as usize).take(MAX_ELEMENTS + 1));
            ensure!(indexes.len() <= MAX_ELEMENTS, "an array may have {MAX_ELEMENTS} elements");
        }
        let max_running = limit.filter(|limit| *limit != "0").map(values::count).transpose()?;
        Ok(Self { indexes, max_running, step })
    }
}

impl Array {
    /// For `%N`. Each call gives a new one.
    pub fn throttle(&self) -> Option<Throttle> {
        let name = format!("array-{}", uuid::Uuid::new_v4().simple());
        Some(Throttle { name, limit: self.max_running?.try_into().ok()? })
    }

    pub fn set_variables(&self, variables: &mut Variables) {
        variables.set("SLURM_ARRAY_TASK_COUNT", self.indexes.len());
        variables.set("SLURM_ARRAY_TASK_STEP", self.step);
        variables.set_some("SLURM_ARRAY_TASK_MIN", self.indexes.first());
        variables.set_some("SLURM_ARRAY_TASK_MAX", self.indexes.last());
    }
}

impl Element {
    pub fn tags(self) -> impl Iterator<Item = (String, String)> {
        let array = self.array.map(|id| (ARRAY_TAG.to_owned(), id.to_string()));
        array.into_iter().chain([(INDEX_TAG.to_owned(), self.index.to_string())])
    }
}
