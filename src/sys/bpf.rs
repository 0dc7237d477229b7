//! Loads, attaches, lists and detaches cgroup device programs.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use super::check;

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
/// Every program on the path to the root must agree, so none below can widen ours.
const ALLOW_MULTI: u32 = 2;
/// The most that the kernel lets one cgroup have.
const MAX_ATTACHED: usize = 64;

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
    /// Some kernels write the later fields whatever size they are told.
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
/// `attributes` must begin `union bpf_attr` as `command` reads it, and each pointer in it must be
/// good for what the kernel does with it.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<RawFd> {
    // SAFETY: the caller's promise.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    Ok(check(result)? as RawFd)
}

/// The program stays until it is detached or the cgroup is removed. A link would end with us.
pub fn attach(cgroup: BorrowedFd<'_>, name: &str, program: &[Instruction]) -> io::Result<()> {
    let mut load = Load {
        prog_type: PROG_TYPE_CGROUP_DEVICE,
        insn_cnt: program.len() as u32,
        insns: program.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
        ..Load::default()
    };
    load.prog_name[..15].iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte);
    // SAFETY: the program and the licence outlive the call, which gives a new descriptor.
    let loaded = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &mut load)?) };
    link(PROG_ATTACH, cgroup, &loaded, ALLOW_MULTI)
}

pub fn detach(cgroup: BorrowedFd<'_>, program: &Program) -> io::Result<()> {
    link(PROG_DETACH, cgroup, &program.fd, 0)
}

fn link(
    command: libc::c_int,
    cgroup: BorrowedFd<'_>,
    program: &OwnedFd,
    attach_flags: u32,
) -> io::Result<()> {
    let (target_fd, attach_bpf_fd) = (cgroup.as_raw_fd() as u32, program.as_raw_fd() as u32);
    let mut attach =
        Attach { target_fd, attach_bpf_fd, attach_type: ATTACH_CGROUP_DEVICE, attach_flags };
    // SAFETY: it has no pointers.
    unsafe { bpf(command, &mut attach) }.map(drop)
}

/// Those on the cgroup itself, and not those that it inherits.
pub fn attached(cgroup: BorrowedFd<'_>) -> io::Result<Vec<Program>> {
    let mut ids = [0u32; MAX_ATTACHED];
    let mut query = Query {
        target_fd: cgroup.as_raw_fd() as u32,
        attach_type: ATTACH_CGROUP_DEVICE,
        prog_ids: ids.as_mut_ptr() as u64,
        prog_cnt: MAX_ATTACHED as u32,
        ..Query::default()
    };
    // SAFETY: the kernel writes at most `prog_cnt` ids.
    unsafe { bpf(PROG_QUERY, &mut query) }?;
    let is_still_there = |opened: &io::Result<Program>| {
        !opened.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::NotFound)
    };
    ids.into_iter().take(query.prog_cnt as usize).map(open).filter(is_still_there).collect()
}

fn open(mut id: u32) -> io::Result<Program> {
    // SAFETY: the id is all that this command needs, and it gives a new descriptor.
    let fd = unsafe { OwnedFd::from_raw_fd(bpf(PROG_GET_FD_BY_ID, &mut id)?) };
    let mut info = Info::default();
    let (bpf_fd, info_len) = (fd.as_raw_fd() as u32, size_of::<Info>() as u32);
    // SAFETY: the kernel writes at most `info_len` bytes, and the pointers in `info` are null.
    unsafe {
        bpf(OBJ_GET_INFO_BY_FD, &mut GetInfo { bpf_fd, info_len, info: &raw mut info as u64 })
    }?;
    Ok(Program { name: String::from_utf8_lossy(&info.name).trim_end_matches('\0').to_owned(), fd })
}
