//! Processors. Windows keeps them in groups of up to 64, and a processor's number here is 64 × group + index.

use std::cmp::Reverse;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::ERROR_SUCCESS;
use windows_sys::Win32::System::Kernel::PROCESSOR_NUMBER;
use windows_sys::Win32::System::Registry::{HKEY_LOCAL_MACHINE, RRF_RT_REG_SZ, RegGetValueW};
use windows_sys::Win32::System::SystemInformation::{
    CpuSetInformation, GROUP_AFFINITY, GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION as Record,
    SYSTEM_CPU_SET_INFORMATION_0_0 as CpuSet,
};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetCurrentProcessorNumberEx, GetCurrentThread, GetProcessAffinityMask,
    GetThreadGroupAffinity, SetThreadGroupAffinity,
};
use windows_sys::w;

use crate::Processor;

const GROUP_SIZE: usize = 64;

fn number(group: u16, index: u8) -> usize {
    GROUP_SIZE * usize::from(group) + usize::from(index)
}

/// The processor's bit in the masks of `group`; 0 if it is in another.
fn bit(group: u16, processor: usize) -> usize {
    usize::from(processor / GROUP_SIZE == usize::from(group)) << (processor % GROUP_SIZE)
}

/// Those that the process may use, performance cores before efficiency cores.
pub fn processors() -> Vec<Processor> {
    let mut sets = cpu_sets();
    let limit = process_limit();
    sets.sort_by_key(|set| Reverse(set.EfficiencyClass));
    let describe = |set: CpuSet| Processor {
        number: number(set.Group, set.LogicalProcessorIndex),
        core: number(set.Group, set.CoreIndex),
        node: set.NumaNodeIndex.into(),
    };
    let is_allowed = |processor: &Processor| {
        limit.is_none_or(|limit| limit.Mask & bit(limit.Group, processor.number) != 0)
    };
    sets.into_iter().map(describe).filter(is_allowed).collect()
}

/// One for each processor of the PC.
fn cpu_sets() -> Vec<CpuSet> {
    let mut length = 0;
    // SAFETY: without a buffer, the call only stores the length that it needs.
    unsafe { GetSystemCpuSetInformation(null_mut(), 0, &mut length, null_mut(), 0) };
    let mut bytes = vec![0u64; (length as usize).div_ceil(8)];
    let start: *mut Record = bytes.as_mut_ptr().cast();
    // SAFETY: the buffer is writable for `length` bytes, and aligned as the records are.
    if unsafe { GetSystemCpuSetInformation(start, length, &mut length, null_mut(), 0) } == 0 {
        return Vec::new();
    }
    // A later Windows may have longer records, so each states its size.
    let mut sets = Vec::new();
    let mut offset = 0;
    while offset + size_of::<Record>() <= length as usize {
        // SAFETY: the record lies in the buffer, and any bits are a valid one.
        let record = unsafe { start.byte_add(offset).read_unaligned() };
        if record.Type == CpuSetInformation {
            // SAFETY: the type names this member of the union.
            sets.push(unsafe { record.Anonymous.CpuSet });
        }
        offset += (record.Size as usize).max(1);
    }
    sets
}

/// The process's affinity, if it has been narrowed, as by `start /affinity`. That is always within one group.
fn process_limit() -> Option<GROUP_AFFINITY> {
    let mut own = 0;
    let mut all = 0;
    // SAFETY: both masks are writable.
    let is_known = unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut own, &mut all) } != 0;
    let thread = thread_affinity()?;
    (is_known && own != all).then_some(GROUP_AFFINITY { Mask: own, ..thread })
}

fn thread_affinity() -> Option<GROUP_AFFINITY> {
    let mut affinity = GROUP_AFFINITY::default();
    // SAFETY: the structure is writable.
    (unsafe { GetThreadGroupAffinity(GetCurrentThread(), &mut affinity) } != 0).then_some(affinity)
}

/// False if the system refuses.
fn set_thread_affinity(group: u16, mask: usize) -> bool {
    let affinity = GROUP_AFFINITY { Mask: mask, Group: group, ..Default::default() };
    // SAFETY: the structure is readable, and the earlier affinity is not asked for.
    unsafe { SetThreadGroupAffinity(GetCurrentThread(), &affinity, null_mut()) != 0 }
}

/// Keeps the calling thread on one processor.
pub fn pin_to(processor: usize) {
    let group = (processor / GROUP_SIZE) as u16;
    set_thread_affinity(group, bit(group, processor));
}

/// Moves the calling thread if it is on one of `processors`, and leaves its affinity as it was.
pub fn move_off(processors: &[usize]) {
    let mut current = PROCESSOR_NUMBER::default();
    // SAFETY: the structure is writable.
    unsafe { GetCurrentProcessorNumberEx(&mut current) };
    if processors.contains(&number(current.Group, current.Number))
        && let Some(GROUP_AFFINITY { Group: group, Mask: allowed, .. }) = thread_affinity()
    {
        let others = processors.iter().fold(allowed, |mask, &processor| mask & !bit(group, processor));
        if others != 0 && set_thread_affinity(group, others) {
            set_thread_affinity(group, allowed);
        }
    }
}

/// The processor's name for people.
pub fn cpu_model() -> Option<String> {
    let key = w!(r"HARDWARE\DESCRIPTION\System\CentralProcessor\0");
    let value = w!("ProcessorNameString");
    let mut name = [0u16; 256];
    let mut size = size_of_val(&name) as u32;
    let buffer = name.as_mut_ptr().cast();
    // SAFETY: both names end in a zero, and the buffer is writable for `size` bytes.
    let status =
        unsafe { RegGetValueW(HKEY_LOCAL_MACHINE, key, value, RRF_RT_REG_SZ, null_mut(), buffer, &mut size) };
    let name = name.split(|&unit| unit == 0).next().filter(|_| status == ERROR_SUCCESS)?;
    Some(String::from_utf16_lossy(name).trim().to_owned())
}
