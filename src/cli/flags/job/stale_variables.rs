//! The submitter's variables that would be false in a task, because they describe the submitter's
//! login session, host or job. A name that ends in `_` stands for all that begin with it.

use std::ffi::{OsStr, OsString};

use crate::{
    model::{DEFAULTS_VARIABLE, Rendezvous},
    rpc::socket_file::AGENT_SOCKET_VARIABLE,
};

/// These name a host, a terminal, a display, a socket or a service that the task does not have.
const OF_SESSION: [&str; 24] = [
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "GPG_TTY",
    "HOSTNAME",
    "INVOCATION_ID",
    "JOURNAL_STREAM",
    "NOTIFY_SOCKET",
    "SSH_AGENT_PID",
    "SSH_AUTH_SOCK",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_TTY",
    "STY",
    "TMUX",
    "TMUX_PANE",
    "VSCODE_IPC_HOOK_CLI",
    "WAYLAND_DISPLAY",
    "WINDOWID",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_CLASS",
    "XDG_SESSION_ID",
    "XDG_SESSION_TYPE",
    "XDG_VTNR",
];

/// What a launcher sets for its processes. Each list is stale if the variable before it is set.
const OF_LAUNCHERS: [(&str, &[&str]); 6] = [
    (
        "BERTH_TASK",
        &[
            DEFAULTS_VARIABLE,
            AGENT_SOCKET_VARIABLE,
            "BERTH_DEADLINE",
            "BERTH_ITEM",
            "BERTH_MEM_MIB",
        ],
    ),
    ("BERTH_TASK", &Rendezvous::VARIABLES),
    ("TORCHELASTIC_RUN_ID", &Rendezvous::VARIABLES),
    (
        "TORCHELASTIC_RUN_ID",
        &[
            "TORCHELASTIC_",
            "RANK",
            "WORLD_SIZE",
            "LOCAL_RANK",
            "LOCAL_WORLD_SIZE",
            "GROUP_RANK",
            "GROUP_WORLD_SIZE",
            "ROLE_NAME",
            "ROLE_RANK",
            "ROLE_WORLD_SIZE",
        ],
    ),
    ("OMPI_COMM_WORLD_RANK", &["OMPI_", "PMIX_"]),
    ("SLURM_JOB_ID", &["SLURM_", "SLURMD_", "PMI_", "PMIX_"]),
];

pub fn is_stale(name: &OsStr, value: &OsStr, variables: &[(OsString, OsString)]) -> bool {
    let Some(name) = name.to_str() else { return false };
    let get = |wanted: &str| variables.iter().find(|(name, _)| name == wanted).map(|(_, v)| v);
    let matches = |pattern: &&str| {
        if pattern.ends_with('_') { name.starts_with(pattern) } else { name == *pattern }
    };
    get(DEFAULTS_VARIABLE).is_some_and(|list| is_default(name, value, list))
        || OF_SESSION.iter().any(matches)
        || OF_LAUNCHERS.iter().any(|(mark, stale)| stale.iter().any(matches) && get(mark).is_some())
}

/// `defaults` is the value of `DEFAULTS_VARIABLE`. A default that the user has changed is theirs.
pub fn is_default(name: &str, value: &OsStr, defaults: &OsStr) -> bool {
    format!(";{}", defaults.display()).contains(&format!(";{name}={};", value.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(environment: &str) -> String {
        let pairs = environment.split(' ').map(|entry| entry.split_once('=').unwrap());
        let variables: Vec<(OsString, OsString)> =
            pairs.map(|(n, v)| (n.into(), v.into())).collect();
        let kept = variables.iter().filter(|(name, value)| !is_stale(name, value, &variables));
        kept.map(|(name, _)| name.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_launchers_variables_are_stale_only_under_that_launcher() {
        assert_eq!(
            kept("MASTER_PORT=1 RANK=0 OMPI_MCA_x=1 HOSTNAME=a"),
            "MASTER_PORT RANK OMPI_MCA_x"
        );
        assert_eq!(kept("BERTH_TASK=1.0 MASTER_PORT=1 BERTH_DEADLINE=9 A=1"), "BERTH_TASK A");
        assert_eq!(kept("TORCHELASTIC_RUN_ID=x RANK=3 MASTER_ADDR=a RANKING=1"), "RANKING");
        assert_eq!(kept("SLURM_JOB_ID=7 SLURM_NTASKS=8 A=1"), "A");
    }

    #[test]
    fn a_default_is_stale_unless_the_user_has_changed_it() {
        assert_eq!(kept("BERTH_TASK=1.0 BERTH_DEFAULTS=A=1;B=1; A=1 B=2"), "BERTH_TASK B");
    }
}
