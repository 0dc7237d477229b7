//! The devices that every task gets.

use super::{Host, Request};
use crate::{
    containerizer::{Plan, cgroup::DeviceRule},
    gpu::DeviceNode,
};

const NODES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];

/// `/dev/ptmx` and `/dev/pts/*`. They need only rules: the task's own devpts has the nodes.
const TERMINALS: [DeviceRule; 2] =
    [DeviceRule { major: 5, minor: Some(2) }, DeviceRule { major: 136, minor: None }];

pub fn isolate(_: &Host, request: &Request<'_>, plan: &mut Plan) {
    for (name, major, minor) in NODES {
        allow(plan, DeviceNode { name: name.into(), major, minor });
    }
    plan.allowed_devices.extend(TERMINALS);
    if request.launch.spec.nested {
        allow(plan, DeviceNode { name: "fuse".into(), major: 10, minor: 229 });
    }
}

/// Gives the task the node in its `/dev`, and a rule that lets it open it.
pub fn allow(plan: &mut Plan, node: DeviceNode) {
    plan.allowed_devices.push(DeviceRule { major: node.major, minor: Some(node.minor) });
    if !plan.nodes.iter().any(|present| present.name == node.name) {
        plan.nodes.push(node);
    }
}
