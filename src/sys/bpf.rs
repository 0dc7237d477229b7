//! Loads, attaches, lists and detaches cgroup device programs.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use super::errno::check;

/// The kernel's `struct bpf_insn`, on a little-endian machine.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub opcode: u8,
    /// The source in the high four bits and the destination in the low four.
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

pub struct Program {
    pub name: String,
    fd: OwnedFd,
}

const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_DETACH: libc::c_int = 9;
const PROG_GET_FD_BY_ID: libc::c_int = 13;
const OBJ_GET_INFO_BY_FD: libc::c_int = 15;
const PROG_QUERY: libc::c_int = 16;

const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// `BPF_F_ALLOW_MULTI`: every program from a cgroup up to the root must allow an access, so a
/// program on a child cgroup cannot override ours.
const ALLOW_MULTI: u32 = 2;
/// The most programs that the kernel lets one cgroup have.
const MAX_ATTACHED: usize = 64;

// Each of the next four structs is the start of `union bpf_attr`, as one command reads it.

#[repr(C)]
#[derive(Default)]
struct Load {
    prog_type: u32,
    insn_cnt: u32,
    insns: u64,
    license: u64,
    unused: [u64; 3],
    prog_name: [u8; 16],
}

#[repr(C)]
struct Attach {
    target_fd: u32,
    attach_bpf_fd: u32,
    attach_type: u32,
    attach_flags: u32,
}

#[repr(C)]
#[derive(Default)]
struct Query {
    target_fd: u32,
    attach_type: u32,
    flags: u64,
    prog_ids: u64,
    prog_cnt: u32,
    /// Some kernels write to the later fields whatever size they are given, so leave room for them.
    unused: [u32; 9],
}

#[repr(C)]
struct GetInfo {
    bpf_fd: u32,
    info_len: u32,
    info: u64,
}

/// The beginning of `struct bpf_prog_info`.
#[repr(C)]
#[derive(Default)]
struct Info {
    unused: [u64; 8],
    name: [u8; 16],
}

/// # Safety
///
/// `attributes` must be laid out as the start of `union bpf_attr` for `command`. Each pointer in it
/// must be valid for what the kernel reads or writes through it.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<RawFd> {
    // SAFETY: `attributes` is valid for reads and writes of the size that is passed, and the caller
    // vouches for its layout and the pointers in it.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    Ok(check(result)? as RawFd)
}

/// Loads `program` and attaches it to the cgroup, where it stays until it is detached or the cgroup
/// is removed. A BPF link is not used, since it would be detached when this process exits.
pub fn attach(cgroup: BorrowedFd<'_>, name: &str, program: &[Instruction]) -> io::Result<()> {
    let mut load = Load {
        prog_type: PROG_TYPE_CGROUP_DEVICE,
        insn_cnt: program.len() as u32,
        insns: program.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
        ..Load::default()
    };
    // The last byte stays NUL.
    for (target, byte) in load.prog_name[..15].iter_mut().zip(name.bytes()) {
        *target = byte;
    }
    // SAFETY: `insns` points to `insn_cnt` instructions and `license` to a C string, and both
    // outlive the call. It returns a new descriptor, which nothing else owns.
    let loaded = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &mut load)?) };
    attach_or_detach(PROG_ATTACH, cgroup, &loaded, ALLOW_MULTI)
}

pub fn detach(cgroup: BorrowedFd<'_>, program: &Program) -> io::Result<()> {
    attach_or_detach(PROG_DETACH, cgroup, &program.fd, 0)
}

fn attach_or_detach(
    command: libc::c_int,
    cgroup: BorrowedFd<'_>,
    program: &OwnedFd,
    attach_flags: u32,
) -> io::Result<()> {
    let mut attach = Attach {
        target_fd: cgroup.as_raw_fd() as u32,
        attach_bpf_fd: program.as_raw_fd() as u32,
        attach_type: ATTACH_CGROUP_DEVICE,
        attach_flags,
    };
    // SAFETY: `Attach` is the layout for both commands, and has no pointers.
    unsafe { bpf(command, &mut attach) }?;
    Ok(())
}

/// The device programs on the cgroup itself, without those that it inherits.
pub fn attached(cgroup: BorrowedFd<'_>) -> io::Result<Vec<Program>> {
    let mut ids = [0u32; MAX_ATTACHED];
    let mut query = Query {
        target_fd: cgroup.as_raw_fd() as u32,
        attach_type: ATTACH_CGROUP_DEVICE,
        prog_ids: ids.as_mut_ptr() as u64,
        prog_cnt: MAX_ATTACHED as u32,
        ..Query::default()
    };
    // SAFETY: `prog_ids` points to `ids`, and the kernel writes at most `prog_cnt` ids, its length.
    unsafe { bpf(PROG_QUERY, &mut query) }?;
    let mut programs = Vec::new();
    for id in ids.into_iter().take(query.prog_cnt as usize) {
        match open(id) {
            // The program has been detached and freed since the query.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            opened => programs.push(opened?),
        }
    }
    Ok(programs)
}

fn open(mut id: u32) -> io::Result<Program> {
    // SAFETY: this command's attributes begin with the id, and the kernel takes the rest as zero.
    // It returns a new descriptor, which nothing else owns.
    let fd = unsafe { OwnedFd::from_raw_fd(bpf(PROG_GET_FD_BY_ID, &mut id)?) };
    let mut info = Info::default();
    let mut get_info = GetInfo {
        bpf_fd: fd.as_raw_fd() as u32,
        info_len: size_of::<Info>() as u32,
        info: &raw mut info as u64,
    };
    // SAFETY: the kernel writes at most `info_len` bytes, the size of `info`. The pointers within
    // `info` are null, so it writes through none of them.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut get_info) }?;
    Ok(Program { name: String::from_utf8_lossy(&info.name).trim_end_matches('\0').to_owned(), fd })
}
