//! What a page's URL asks for: a search, filters, and which part of a long list.

use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::model::Job;

pub const PAGE_SIZE: usize = 100;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    /// A job's id, or a part of its name.
    pub q: String,
    pub user: String,
    pub queue: String,
    pub state: String,
    /// From 1.
    pub page: usize,
}

impl Query {
    pub fn parse(text: &str) -> Result<Self, Status> {
        let query: Self = serde_urlencoded::from_str(text)
            .map_err(|error| Status::invalid_argument(format!("the URL is wrong: {error}")))?;
        let [q, user, queue, state] =
            [query.q, query.user, query.queue, query.state].map(|text| text.trim().to_lowercase());
        Ok(Self { q, user, queue, state, page: query.page })
    }

    pub fn matches(&self, job: &Job) -> bool {
        let has = |text: &str, part: &str| part.is_empty() || text.to_lowercase().contains(part);
        (has(&job.spec.name, &self.q) || self.q.parse() == Ok(job.id))
            && has(&job.user.name, &self.user)
            && has(&job.spec.queue, &self.queue)
            && (self.state.is_empty() || self.state.parse() == Ok(job.status.state))
    }

    /// How many of `total` rows come before this page. A page past the end is the last.
    pub fn skipped(&self, total: usize) -> usize {
        (self.page.min(total.div_ceil(PAGE_SIZE)).max(1) - 1) * PAGE_SIZE
    }

    /// The links to the pages before and after this one. They lead to the heading `anchor`.
    pub fn pager(&self, total: usize, anchor: &str) -> Markup {
        let skipped = self.skipped(total);
        let (page, last) = (skipped / PAGE_SIZE + 1, total.div_ceil(PAGE_SIZE));
        let link = |page| {
            format!(
                "?{}#{anchor}",
                serde_urlencoded::to_string(Self { page, ..self.clone() }).unwrap_or_default()
            )
        };
        html! {
            nav .pager #pager {
                @if last > 1 { span { (skipped + 1) " to " (total.min(skipped + PAGE_SIZE)) " of " (total) } }
                @if page > 1 { a #previous href=(link(page - 1)) { "Previous" } }
                @if page < last { a #next href=(link(page + 1)) { "Next" } }
            }
        }
    }
}
