//! Refuses the system calls that no task needs. Most need a capability that a task lacks, but a
//! user namespace would give it. `ptrace` and `perf_event_open` stay, for debuggers and profilers.

use std::io;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::sys;

const REFUSED: [i64; 21] = [
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    libc::SYS_kexec_file_load,
    libc::SYS_reboot,
    libc::SYS_bpf,
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
    libc::SYS_open_by_handle_at,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    libc::SYS_acct,
];

/// The x32 ABI reaches the same calls with this bit set.
const X32: i64 = 0x4000_0000;

pub fn install() -> io::Result<()> {
    sys::install_seccomp_filter(&compile().map_err(io::Error::other)?)
}

fn compile() -> Result<BpfProgram, seccompiler::BackendError> {
    let rules =
        REFUSED.into_iter().flat_map(|call| [call, call | X32]).map(|call| (call, Vec::new()));
    let (refuse, architecture) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
    SeccompFilter::new(rules.collect(), SeccompAction::Allow, refuse, architecture.try_into()?)?
        .try_into()
}
