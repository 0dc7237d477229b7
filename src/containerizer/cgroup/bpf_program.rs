//! Builds the BPF program that filters device access on cgroup v2. The kernel runs it on a `struct
//! bpf_cgroup_dev_ctx`, and allows the access if it returns 1.

use super::DeviceRule;
use crate::sys::bpf::Instruction;

// The registers that the program uses.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
/// Holds the device's type in its low half, and the requested access in its high half.
const ACCESS: u8 = 2;
const MAJOR: u8 = 3;
const MINOR: u8 = 4;

const DEVICE_TYPE_MASK: u32 = 0xffff;
/// The kernel's `BPF_DEVCG_DEV_CHAR`.
const CHARACTER_DEVICE: u32 = 2;
/// `BPF_DEVCG_ACC_READ | BPF_DEVCG_ACC_WRITE`, in the high half of `ACCESS`.
const READ_OR_WRITE: u32 = (2 | 4) << 16;

/// A program that allows reading and writing the devices in `rules`, and denies all else.
pub fn allow_only(rules: &[DeviceRule]) -> Vec<Instruction> {
    // This mask keeps the `mknod` bit, so that `mknod` never matches a rule.
    assemble(rules, !READ_OR_WRITE, true)
}

/// A program that denies any access to the devices in `rules`, and allows all else.
pub fn deny_only(rules: &[DeviceRule]) -> Vec<Instruction> {
    assemble(rules, DEVICE_TYPE_MASK, false)
}

/// A request matches if `ACCESS & access_mask` is `CHARACTER_DEVICE` and a rule has its numbers.
fn assemble(rules: &[DeviceRule], access_mask: u32, allow_listed: bool) -> Vec<Instruction> {
    let mut program = vec![
        load_word(ACCESS, 0),
        load_word(MAJOR, 4),
        load_word(MINOR, 8),
        and(ACCESS, access_mask),
        skip_if_equal(ACCESS, CHARACTER_DEVICE, 2),
    ];
    program.extend(return_verdict(!allow_listed));
    for rule in rules {
        match rule.minor {
            Some(minor) => program.extend([
                skip_unless_equal(MAJOR, rule.major, 3),
                skip_unless_equal(MINOR, minor, 2),
            ]),
            None => program.push(skip_unless_equal(MAJOR, rule.major, 2)),
        }
        program.extend(return_verdict(allow_listed));
    }
    program.extend(return_verdict(!allow_listed));
    program
}

fn instruction(opcode: u8, registers: u8, offset: i16, immediate: u32) -> Instruction {
    Instruction { opcode, registers, offset, immediate: immediate.cast_signed() }
}

fn load_word(register: u8, offset: i16) -> Instruction {
    instruction(0x61, CONTEXT << 4 | register, offset, 0)
}

fn and(register: u8, mask: u32) -> Instruction {
    instruction(0x54, register, 0, mask)
}

fn skip_if_equal(register: u8, value: u32, skipped: i16) -> Instruction {
    instruction(0x15, register, skipped, value)
}

fn skip_unless_equal(register: u8, value: u32, skipped: i16) -> Instruction {
    instruction(0x55, register, skipped, value)
}

fn return_verdict(allow: bool) -> [Instruction; 2] {
    const MOV_IMMEDIATE: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    [instruction(MOV_IMMEDIATE, RESULT, 0, allow.into()), instruction(EXIT, 0, 0, 0)]
}
