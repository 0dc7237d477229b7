//! The v2 device filter, as data. The kernel runs it on a `struct bpf_cgroup_dev_ctx`, and allows
//! the access if it returns 1.

use super::DeviceRule;
use crate::sys::bpf::Instruction;

const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
/// The kind of device in the low half, and the kinds of access in the high half.
const ACCESS: u8 = 2;
const MAJOR: u8 = 3;
const MINOR: u8 = 4;

const KIND_OF_DEVICE: u32 = 0xffff;
const CHARACTER_DEVICE: u32 = 2;
const READ_OR_WRITE: u32 = (2 | 4) << 16;

/// Allows reading and writing these, and nothing else.
pub fn allowing(rules: &[DeviceRule]) -> Vec<Instruction> {
    // Anything that is left but "character device" is a block device or `mknod`.
    assemble(rules, !READ_OR_WRITE, true)
}

/// Denies any access to these, and nothing else.
pub fn denying(rules: &[DeviceRule]) -> Vec<Instruction> {
    assemble(rules, KIND_OF_DEVICE, false)
}

fn assemble(rules: &[DeviceRule], access_mask: u32, if_listed: bool) -> Vec<Instruction> {
    let mut program = vec![
        load_word(ACCESS, 0),
        load_word(MAJOR, 4),
        load_word(MINOR, 8),
        and(ACCESS, access_mask),
        skip_if_equal(ACCESS, CHARACTER_DEVICE, 2),
    ];
    program.extend(answer(!if_listed));
    for rule in rules {
        match rule.minor {
            Some(minor) => program.extend([
                skip_unless_equal(MAJOR, rule.major, 3),
                skip_unless_equal(MINOR, minor, 2),
            ]),
            None => program.push(skip_unless_equal(MAJOR, rule.major, 2)),
        }
        program.extend(answer(if_listed));
    }
    program.extend(answer(!if_listed));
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

fn answer(allow: bool) -> [Instruction; 2] {
    let (set, exit) = (0xb7, 0x95);
    [instruction(set, RESULT, 0, allow.into()), instruction(exit, 0, 0, 0)]
}
