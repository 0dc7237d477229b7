//! A seccomp filter that denies system calls which no task needs. Most also need a capability that
//! a task lacks, but it could gain that in a user namespace. `ptrace` and `perf_event_open` stay
//! allowed, for debuggers and profilers.

use std::{io, mem::offset_of};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data,
    sock_filter,
};

use crate::sys;

const DENIED_CALLS: [i64; 11] = [
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    libc::SYS_kexec_file_load,
    libc::SYS_reboot,
    libc::SYS_bpf,
    libc::SYS_open_by_handle_at,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    libc::SYS_acct,
];

/// Denied too, unless the task is `--nested`.
const MOUNT_CALLS: [i64; 10] = [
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
];

/// The x32 ABI reaches the same calls with this bit set in their numbers.
const X32_SYSCALL_BIT: u32 = 0x4000_0000;

/// The kernel's `AUDIT_ARCH_*` value: the ELF machine number, marked 64-bit and little-endian.
const NATIVE_ARCH: u32 = 0xc000_0000 | MACHINE as u32;
#[cfg(target_arch = "x86_64")]
const MACHINE: u16 = libc::EM_X86_64;
#[cfg(target_arch = "aarch64")]
const MACHINE: u16 = libc::EM_AARCH64;

pub fn install(may_mount: bool) -> io::Result<()> {
    let mounts: &[i64] = if may_mount { &[] } else { &MOUNT_CALLS };
    sys::install_seccomp_filter(&program(&[&DENIED_CALLS, mounts].concat()))
}

/// Written by hand, with one instruction for each denied call. The kernel evaluates a new filter
/// for every call number, and a compiler's longer program would add 0.5 ms to each launch.
fn program(denied: &[i64]) -> Vec<sock_filter> {
    let statement = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset: usize| statement(BPF_LD | BPF_W | BPF_ABS, offset as u32);
    let skip_if_equal =
        |value: u32, jt: u8| sock_filter { jt, ..statement(BPF_JMP | BPF_JEQ | BPF_K, value) };
    let return_action = |action: u32| statement(BPF_RET | BPF_K, action);
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        skip_if_equal(NATIVE_ARCH, 1),
        // Another ABI has other call numbers, which the list would not catch.
        return_action(libc::SECCOMP_RET_KILL_PROCESS),
        load(offset_of!(seccomp_data, nr)),
        statement(BPF_ALU | BPF_AND | BPF_K, !X32_SYSCALL_BIT),
    ];
    for (index, &call) in denied.iter().enumerate() {
        // A match skips the remaining comparisons and the "allow", and lands on the EPERM.
        let skipped = denied.len() - index;
        program.push(skip_if_equal(call as u32, skipped as u8));
    }
    program.push(return_action(libc::SECCOMP_RET_ALLOW));
    program.push(return_action(libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    program
}
