//! Parses and validates the queue file, which `docs/queues.md` describes.

use std::{collections::BTreeMap, path::Path, time::Duration};

use nix::unistd::{Group, User};

use super::yaml::{self, FileError, Node, Problem};
use crate::model::{
    CPUS, GPUS, Limits, MEM, Members, PORTS, Quantities, Queue, Queues, ROOT_QUEUE, Rules, Scalar,
    full_queue_name, is_identifier, printable,
    units::{format_amount, parse_duration, parse_size},
};

const MAX_QUEUES: usize = 1000;
const KEYS: [&str; 21] = [
    "name",
    "guaranteed",
    "max",
    "weight",
    "preemption_delay",
    "users",
    "groups",
    "max_per_user",
    "default_per_gpu",
    "default_time",
    "max_time",
    "max_grace",
    "max_priority",
    "pin_cpus",
    "usage_half_life",
    "admins",
    "max_tasks_per_user",
    "deny_users",
    "idle_limit",
    "preempt_by_priority",
    "queues",
];

type Fields<'a> = BTreeMap<&'static str, &'a Node>;

/// Reads the file. It looks up users and groups, so it may block on a directory server.
pub fn load(path: &Path) -> Result<Queues, FileError> {
    yaml::read(path, interpret)
}

pub fn interpret(root: &Node) -> Result<Queues, Problem> {
    // An editor may be halfway through saving the file, and an empty one would lift every limit.
    if root.is_nothing() {
        return Err(root.problem(
            "the file is empty\n  help: write `queues: []` for one queue with no limits",
        ));
    }
    let mut queues = Queues(Vec::new());
    add_queue(&mut queues, root, None)?;
    // A file with only the root queue gets a default queue, since jobs run only in leaves.
    if let [only] = &queues.0[..] {
        queues.0.push(Queue::new(crate::model::DEFAULT_QUEUE, Some(0), only.rules.clone()));
    }
    Ok(queues)
}

/// Adds the queue in `node` and all beneath it. Returns how much of its parent's guarantee it
/// takes.
fn add_queue(
    queues: &mut Queues,
    node: &Node,
    parent: Option<usize>,
) -> Result<Quantities, Problem> {
    let fields = node.fields(&KEYS)?;
    let index = queues.0.len();
    let inherited = parent.map(|parent| queues.0[parent].rules.clone()).unwrap_or_default();
    let limits_at = |key| fields.get(key).map(|node| parse_limits(node)).transpose();
    let queue = Queue {
        name: parse_name(queues, node, &fields, parent)?,
        parent,
        guaranteed: limits_at("guaranteed")?.unwrap_or_default(),
        max: limits_at("max")?.unwrap_or_default(),
        weight: fields.get("weight").map_or(Ok(Scalar::ONE), |node| parse_weight(node))?,
        members: parse_members(&fields)?,
        max_per_user: limits_at("max_per_user")?,
        max_tasks_per_user: fields
            .get("max_tasks_per_user")
            .map(|node| node.parsed(str::parse))
            .transpose()?,
        admins: parse_people(&fields, "admins")?,
        denied: parse_people(&fields, "deny_users")?,
        rules: parse_rules(&fields, inherited)?,
    };
    queues.0.push(queue);
    if let Some(node) = fields.get("guaranteed") {
        check_against_maxima(queues, index).map_err(|message| node.problem(message))?;
    }
    if let Some(node) = fields.get("queues").filter(|node| node.entries().is_ok()) {
        return Err(node.problem("`queues` is a list: begin each queue with `- name:`"));
    }
    let mut needed = Quantities::default();
    for child in fields.get("queues").map_or(&[][..], |node| node.items()) {
        needed.add(&add_queue(queues, child, Some(index))?);
        let Queue { name, guaranteed, .. } = &queues.0[index];
        if let Some((resource, amount)) = guaranteed.exceeded_by(&Quantities::default(), &needed) {
            return Err(child.problem(format_args!(
                "with this queue, those under {name} are guaranteed {}, and it has only {amount} \
                 itself\n  help: lower theirs, or raise its own",
                format_amount(resource, needed.get(resource))
            )));
        }
    }
    // Where the queue has a guarantee of its own, that counts in place of its children's sum.
    for (resource, amount) in queues.0[index].guaranteed.iter() {
        needed.set(resource, amount);
    }
    Ok(needed)
}

/// Fails if the queue's guarantee is above its own `max`, or that of any queue above it.
fn check_against_maxima(queues: &Queues, index: usize) -> Result<(), String> {
    let guaranteed: Quantities = queues.0[index].guaranteed.iter().collect();
    for queue in queues.path(index) {
        if let Some((resource, most)) = queue.max.exceeded_by(&Quantities::default(), &guaranteed) {
            return Err(format!(
                "a guarantee of {} is above the max of {most} that {} has",
                format_amount(resource, guaranteed.get(resource)),
                queue.name
            ));
        }
    }
    Ok(())
}

/// Returns the queue's full name, such as `root.research`. The file may give it in full or in
/// short.
fn parse_name(
    queues: &Queues,
    queue: &Node,
    fields: &Fields<'_>,
    parent: Option<usize>,
) -> Result<String, Problem> {
    let Some(parent) = parent.map(|parent| &queues.0[parent].name) else {
        return match fields.get("name") {
            Some(node) if !node.text()?.eq_ignore_ascii_case(ROOT_QUEUE) => Err(node
                .problem("the top level is the queue root\n  help: list others under `queues:`")),
            _ => Ok(ROOT_QUEUE.to_owned()),
        };
    };
    let node = fields.get("name").ok_or_else(|| queue.problem("this queue has no `name`"))?;
    let text = node.text()?;
    let own = match text.rsplit_once('.') {
        Some((above, own)) if full_queue_name(above).eq_ignore_ascii_case(parent) => own,
        _ => text,
    };
    let name = format!("{parent}.{own}");
    if !is_identifier(own) || own.contains('.') || !is_identifier(&name) {
        Err(node.problem(format_args!(
            "`{}` is not a name for a queue in {parent}\n  help: use letters, digits, `-` and `_`, \
             253 at most with those above it, and nest queues with `queues:`",
            printable(text)
        )))
    } else if queues.find(&name).is_some() {
        Err(node.problem(format_args!("there is a queue {name} already")))
    } else if queues.0.len() >= MAX_QUEUES {
        Err(node.problem(format_args!("there may be {MAX_QUEUES} queues at most")))
    } else {
        Ok(name)
    }
}

fn parse_limits(node: &Node) -> Result<Limits, Problem> {
    let mut limits = Limits::default();
    for (key, value) in node.entries()? {
        let lower = key.text()?.to_ascii_lowercase();
        // As names of custom resources, these misspellings would silently limit nothing.
        let misspellings = [("gpu", GPUS), ("cpu", CPUS), ("memory", MEM)];
        let misspelling = misspellings.into_iter().find(|(wrong, _)| *wrong == lower);
        let name = if [CPUS, GPUS, MEM].contains(&lower.as_str()) { &lower } else { key.text()? };
        if let Some((wrong, right)) = misspelling {
            return Err(
                key.problem(format_args!("there is no resource `{wrong}`; write `{right}`"))
            );
        } else if !is_identifier(name) || lower == PORTS {
            let name = printable(name);
            return Err(key.problem(format_args!(
                "`{name}` is not the name of a scalar resource\n  help: write {{gpus: 2}}, with a space"
            )));
        }
        let amount =
            if name == MEM { value.parsed(parse_size)? } else { value.parsed(str::parse)? };
        if ![CPUS, GPUS, MEM].contains(&name) {
            tracing::info!(
                "`{name}`, on line {}, is taken for a resource that agents offer",
                key.line
            );
        }
        if name == GPUS && amount.as_whole().is_none() {
            return Err(value.problem("GPUs are counted whole"));
        } else if limits.0.insert(name.to_owned(), amount).is_some() {
            return Err(key.problem(format_args!("`{name}` comes twice")));
        }
    }
    Ok(limits)
}

fn parse_weight(node: &Node) -> Result<Scalar, Problem> {
    let weight = node.parsed(str::parse)?;
    if weight > Scalar::ZERO { Ok(weight) } else { Err(node.problem("a weight is more than 0")) }
}

/// `None` if the queue has neither `users` nor `groups`.
fn parse_members(fields: &Fields<'_>) -> Result<Option<Members>, Problem> {
    let mut members = Members::default();
    for node in items(fields, "users") {
        add_user(&mut members, single_name(node)?, node.line);
    }
    for node in items(fields, "groups") {
        add_group(&mut members, single_name(node)?, node.line);
    }
    let is_restricted = fields.contains_key("users") || fields.contains_key("groups");
    Ok(is_restricted.then_some(members))
}

/// A list of users, and of groups after a `%`.
fn parse_people(fields: &Fields<'_>, key: &str) -> Result<Members, Problem> {
    let mut members = Members::default();
    for node in items(fields, key) {
        let name = single_name(node)?;
        match name.strip_prefix('%') {
            Some(group) => add_group(&mut members, group, node.line),
            None => add_user(&mut members, name, node.line),
        }
    }
    Ok(members)
}

fn items<'a>(fields: &Fields<'a>, key: &str) -> &'a [Node] {
    fields.get(key).map_or(&[], |node| node.items())
}

fn add_user(members: &mut Members, name: &str, line: usize) {
    if name.parse::<u32>().is_err() && !matches!(User::from_name(name), Ok(Some(_))) {
        members
            .unknown
            .push(format!("there is no user {}, whom line {line} names", printable(name)));
    }
    members.users.push(name.to_owned());
}

fn add_group(members: &mut Members, name: &str, line: usize) {
    let gid = match name.parse() {
        Ok(gid) => Some(gid),
        Err(_) => Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw()),
    };
    // Only a warning: otherwise a master could not start while its directory server is down.
    if gid.is_none() {
        members
            .unknown
            .push(format!("there is no group {}, which line {line} names", printable(name)));
    }
    members.groups.extend(gid);
}

fn single_name(node: &Node) -> Result<&str, Problem> {
    let name = node.text()?;
    if name.contains(',') {
        return Err(node.problem("write several names as a list, such as [ana, ben]"));
    }
    Ok(name)
}

/// Overrides the `rules` that the queue inherits with those that it sets.
fn parse_rules(fields: &Fields<'_>, mut rules: Rules) -> Result<Rules, Problem> {
    let time_limit = |node: &Node| match node.parsed(parse_duration)? {
        Duration::ZERO => Err(node.problem("a time limit of 0 would end each task at once")),
        limit => Ok(Some(limit)),
    };
    for (&key, node) in fields {
        match key {
            "preemption_delay" => rules.preemption_delay = node.parsed(parse_duration)?,
            "default_per_gpu" => rules.default_per_gpu = parse_limits(node)?.iter().collect(),
            "default_time" => rules.default_time = time_limit(node)?,
            "max_time" => rules.max_time = time_limit(node)?,
            "max_grace" => rules.max_grace = node.parsed(parse_duration)?,
            "max_priority" => rules.max_priority = node.parsed(str::parse)?,
            "pin_cpus" => rules.pins_cpus = node.boolean()?,
            "usage_half_life" => rules.usage_half_life = node.parsed(parse_duration)?,
            "idle_limit" => {
                rules.idle_limit =
                    Some(node.parsed(parse_duration)?).filter(|limit| !limit.is_zero())
            }
            "preempt_by_priority" => rules.preempts_by_priority = node.boolean()?,
            _ => {}
        }
    }
    match fields.get("default_time") {
        Some(node) if rules.max_time.is_some_and(|most| rules.default_time > Some(most)) => {
            Err(node.problem("default_time is longer than max_time"))
        }
        _ => Ok(rules),
    }
}
