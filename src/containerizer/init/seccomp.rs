//! Refuses the system calls that no task needs. Most need a capability that a task lacks, but a
//! user namespace would give it. `ptrace` and `perf_event_open` stay, for debuggers and profilers.

use std::{io, mem::offset_of};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data,
    sock_filter,
};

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
const X32: u32 = 0x4000_0000;

/// The machine's number in ELF, marked as 64-bit and little-endian.
const OUR_ABI: u32 = 0xc000_0000 | MACHINE as u32;
#[cfg(target_arch = "x86_64")]
const MACHINE: u16 = libc::EM_X86_64;
#[cfg(target_arch = "aarch64")]
const MACHINE: u16 = libc::EM_AARCH64;

pub fn install() -> io::Result<()> {
    sys::install_seccomp_filter(&program())
}

/// One instruction a call. The kernel runs a new filter on every call number, and for the longer
/// program of a general compiler that takes half a millisecond of each launch.
fn program() -> Vec<sock_filter> {
    let plain = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset: usize| plain(BPF_LD | BPF_W | BPF_ABS, offset as u32);
    let skip_if =
        |value: u32, jt: u8| sock_filter { jt, ..plain(BPF_JMP | BPF_JEQ | BPF_K, value) };
    let answer = |action: u32| plain(BPF_RET | BPF_K, action);
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        skip_if(OUR_ABI, 1),
        // Another ABI numbers its calls otherwise.
        answer(libc::SECCOMP_RET_KILL_PROCESS),
        load(offset_of!(seccomp_data, nr)),
        plain(BPF_ALU | BPF_AND | BPF_K, !X32),
    ];
    let to_refusal = (1..=REFUSED.len() as u8).rev();
    program
        .extend(REFUSED.into_iter().zip(to_refusal).map(|(call, far)| skip_if(call as u32, far)));
    program.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32].map(answer),
    );
    program
}
