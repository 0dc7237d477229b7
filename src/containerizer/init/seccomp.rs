//! A seccomp filter that denies system calls which no task needs. Most also need a capability that
//! a task lacks, but it could gain that in a user namespace. `ptrace` and `perf_event_open` stay
//! allowed, for debuggers and profilers.

use std::{io, mem::offset_of};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W,
    seccomp_data, sock_filter,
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

/// How many denied calls one comparison can skip.
const GROUP_SIZE: usize = 6;

pub fn install(may_mount: bool) -> io::Result<()> {
    let mounts: &[i64] = if may_mount { &[] } else { &MOUNT_CALLS };
    sys::install_seccomp_filter(&program([&DENIED_CALLS, mounts].concat()))
}

/// Written by hand, to take few steps. The kernel evaluates a new filter for every call number, and
/// a compiler's longer program would add 0.5 ms to each launch.
fn program(mut denied: Vec<i64>) -> Vec<sock_filter> {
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
    denied.sort_unstable();
    for group in denied.chunks(GROUP_SIZE) {
        // A higher number skips the group's comparisons and its two returns.
        let highest = group[group.len() - 1] as u32;
        let jt = group.len() as u8 + 2;
        program.push(sock_filter { jt, ..statement(BPF_JMP | BPF_JGT | BPF_K, highest) });
        for (index, &call) in group.iter().enumerate() {
            // A match skips the remaining comparisons and the "allow", and lands on the EPERM.
            program.push(skip_if_equal(call as u32, (group.len() - index) as u8));
        }
        program.push(return_action(libc::SECCOMP_RET_ALLOW));
        program.push(return_action(libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    program.push(return_action(libc::SECCOMP_RET_ALLOW));
    program
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evaluate(program: &[sock_filter], arch: u32, call: u32) -> u32 {
        let (mut at, mut value) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            let jump = |is_true| usize::from(if is_true { jt } else { jf });
            at += 1;
            match u32::from(code) {
                code if code == BPF_LD | BPF_W | BPF_ABS => value = [call, arch][k as usize / 4],
                code if code == BPF_ALU | BPF_AND => value &= k,
                code if code == BPF_JMP | BPF_JEQ => at += jump(value == k),
                code if code == BPF_JMP | BPF_JGT => at += jump(value > k),
                BPF_RET => return k,
                code => panic!("unknown instruction {code}"),
            }
        }
    }

    #[test]
    fn exactly_the_listed_calls_are_denied() {
        for denied in [DENIED_CALLS.to_vec(), [&DENIED_CALLS[..], &MOUNT_CALLS].concat()] {
            let program = program(denied.clone());
            for call in 0..1024 {
                let expected = if denied.contains(&call.into()) {
                    libc::SECCOMP_RET_ERRNO | libc::EPERM as u32
                } else {
                    libc::SECCOMP_RET_ALLOW
                };
                assert_eq!(evaluate(&program, NATIVE_ARCH, call), expected, "{call}");
                assert_eq!(evaluate(&program, NATIVE_ARCH, call | X32_SYSCALL_BIT), expected);
                assert_eq!(evaluate(&program, 3, call), libc::SECCOMP_RET_KILL_PROCESS);
            }
        }
    }
}
