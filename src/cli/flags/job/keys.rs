//! The way back from a spec to its flags, for `berth show --spec` and `berth retry`.

use std::{ffi::OsString, fmt::Display, os::unix::ffi::OsStringExt};

use super::file::{COMMAND, EACH};
use crate::model::{
    CPUS, GPUS, JobSpec, MEM, OsText, Quantities, Scalar, StopOrder, Volume, Warning, printable,
    units::exact_duration,
};

/// The keys of a job file, each with its value. Most that have their default are left out.
#[derive(Default)]
pub struct Keys(Vec<(&'static str, Value)>);

enum Value {
    True,
    One(OsText),
    List(Vec<OsText>),
}

fn text(value: impl Display) -> OsText {
    value.to_string().as_str().into()
}

impl Keys {
    /// Without its environment, which a stored spec does not have.
    pub fn of(spec: &JobSpec) -> Self {
        let mut keys = Self::default();
        keys.set("name", Some(&spec.name));
        keys.list("tag", spec.tags.iter().map(|(name, value)| text(format!("{name}={value}"))));
        keys.list("notify", spec.notify.iter().map(text));
        keys.add_resources(spec);
        keys.add_tasks(spec);
        keys.add_placement(spec);
        keys.add_limits(spec);
        keys.add_files(spec);
        keys.list(COMMAND, spec.task.command.iter().cloned());
        keys
    }

    fn add_resources(&mut self, JobSpec { task, has_default_cpus, placement, .. }: &JobSpec) {
        let amount = |name| Some(task.resources.get(name)).filter(|amount| *amount > Scalar::ZERO);
        self.set(if task.gpu.is_share { "gpu-share" } else { "gpus" }, amount(GPUS));
        self.set("gpu-model", task.gpu.model.as_ref());
        self.set("gpu-mem", task.gpu.least_memory_mib.map(|mib| format!("{mib}M")));
        self.set("cpus", amount(CPUS).filter(|_| !has_default_cpus));
        self.set("cpu-limit", task.cpu_limit);
        self.switch("pin-cpus", task.pins_cpus);
        self.set("mem", amount(MEM).map(|mib| format!("{mib}M")));
        let others: Quantities =
            task.resources.iter().filter(|(name, _)| ![CPUS, GPUS, MEM].contains(name)).collect();
        self.set("resources", Some(others).filter(|others| *others != Quantities::default()));
        self.set("ports", Some(placement.ports).filter(|&ports| ports > 0));
    }

    fn add_tasks(&mut self, spec: &JobSpec) {
        let gang = spec.placement.gang;
        if gang.is_some_and(|gang| gang.one_per_host) {
            self.set("nodes", Some(spec.task_count));
        } else if spec.items.is_empty() && spec.task_count > 1 {
            self.set("tasks", Some(spec.task_count));
        }
        self.list(EACH, spec.items.iter().cloned());
        self.set("max-running", spec.placement.max_running);
        self.set("gang", gang.map(|gang| if gang.is_hard { "hard" } else { "soft" }));
        self.set("gang-timeout", gang.and_then(|gang| gang.timeout).map(exact_duration));
        self.switch("allocate", spec.allocates);
    }

    fn add_placement(&mut self, JobSpec { queue, placement, .. }: &JobSpec) {
        self.set("queue", Some(queue));
        self.set("priority", Some(placement.priority).filter(|&priority| priority != 0));
        self.set("on", placement.on.as_ref());
        self.list("exclude", placement.exclude.iter().map(text));
        self.list("feature", placement.features.iter().map(text));
        self.set("reservation", placement.reservation.as_ref());
        self.switch("exclusive", placement.is_exclusive);
        self.switch("hold", placement.hold);
        self.set(
            "begin",
            placement.begin.and_then(|at| jiff::Timestamp::from_millisecond(at.0).ok()),
        );
        self.list("after", placement.after.iter().map(text));
        self.list("after-any", placement.after_any.iter().map(text));
        self.list("after-failure", placement.after_failure.iter().map(text));
        self.set("throttle", placement.throttle.as_ref());
    }

    fn add_limits(&mut self, spec @ JobSpec { task, .. }: &JobSpec) {
        let warning = |warning: Warning| {
            Some(format!("{}@{}", warning.catchable_signal()?, exact_duration(warning.before)))
        };
        self.set("time", task.time_limit.map(exact_duration));
        self.set("warn", task.warning.and_then(warning));
        self.set("resume", Some(spec.resumes).filter(|&resumes| resumes > 0));
        self.set("grace", Some(exact_duration(task.grace)));
        let stop = match task.stop {
            StopOrder::WorkersLast => None,
            StopOrder::All => Some("all"),
            StopOrder::Command => Some("command"),
        };
        self.set("stop", stop);
        self.set("retries", Some(spec.retries).filter(|&retries| retries > 0));
        self.switch("no-requeue", !spec.requeue);
    }

    fn add_files(&mut self, JobSpec { task, .. }: &JobSpec) {
        let volume = |Volume { source, target, is_read_only }: &Volume| {
            let mode: &[u8] = if *is_read_only { b":ro" } else { b"" };
            OsText([&source.0[..], b":", &target.0, mode].concat())
        };
        let image = task.image.as_ref();
        self.set_bytes("workdir", Some(&task.workdir).filter(|dir| !dir.0.is_empty()));
        self.set_bytes("output", task.output_file.as_ref());
        self.set_bytes("error", task.error_file.as_ref());
        self.set("image", image.map(|image| &image.source));
        self.set_bytes("entrypoint", image.and_then(|image| image.entrypoint.as_ref()));
        self.switch("pull", image.is_some_and(|image| image.pulls_anew));
        self.list("volume", task.volumes.iter().map(volume));
        self.set("shm-size", task.shm_bytes.map(|bytes| format!("{}K", bytes.div_ceil(1024))));
        self.switch("nested", task.nested);
    }

    fn set(&mut self, key: &'static str, value: Option<impl Display>) {
        self.set_bytes(key, value.map(text).as_ref());
    }

    fn set_bytes(&mut self, key: &'static str, value: Option<&OsText>) {
        self.0.extend(value.map(|value| (key, Value::One(value.clone()))));
    }

    fn switch(&mut self, key: &'static str, is_on: bool) {
        self.0.extend(is_on.then_some((key, Value::True)));
    }

    fn list(&mut self, key: &'static str, values: impl Iterator<Item = OsText>) {
        let values: Vec<OsText> = values.collect();
        self.0.extend((!values.is_empty()).then_some((key, Value::List(values))));
    }

    pub fn without(mut self, keys: &[&str]) -> Self {
        self.0.retain(|(key, _)| !keys.contains(key));
        self
    }

    /// As a command line would have them.
    pub fn into_words(self) -> Vec<OsString> {
        let mut words = Vec::new();
        for (key, value) in self.0 {
            let flag = |value: OsText| [format!("--{key}=").into_bytes(), value.0].concat();
            match value {
                Value::True => words.push(format!("--{key}").into_bytes()),
                Value::One(value) => words.push(flag(value)),
                Value::List(values) if key == COMMAND => {
                    words.push(b"--".to_vec());
                    words.extend(values.into_iter().map(|value| value.0));
                }
                Value::List(values) => words.extend(values.into_iter().map(flag)),
            }
        }
        words.into_iter().map(OsString::from_vec).collect()
    }

    /// A byte that is not UTF-8 becomes U+FFFD, since YAML cannot hold it.
    pub fn to_yaml(&self) -> String {
        let line = |(key, value): &(&str, Value)| match value {
            Value::True => format!("{key}: true\n"),
            Value::One(value) => format!("{key}: {}\n", scalar(value)),
            Value::List(values) => {
                format!("{key}: [{}]\n", values.iter().map(scalar).collect::<Vec<_>>().join(", "))
            }
        };
        self.0.iter().map(line).collect()
    }
}

/// Quotes what YAML would read otherwise, and escapes what a terminal would obey.
fn scalar(value: &OsText) -> String {
    let text = String::from_utf8_lossy(&value.0);
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._/-+=".contains(c);
    if text.chars().all(is_plain) && !["", "-", "null"].contains(&&*text.to_ascii_lowercase()) {
        return text.into_owned();
    }
    let escape = |c: char| match c.to_string() {
        quote if "\"\\".contains(c) => format!("\\{quote}"),
        _ if c == '\n' => "\\n".to_owned(),
        shown if printable(&shown) == shown => shown,
        _ => format!("\\u{:04x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
