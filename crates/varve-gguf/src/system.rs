//! The two calls on a mapped file that differ between systems.

#[cfg(unix)]
pub(crate) use unix::{prefetch, read_exact_at};
#[cfg(windows)]
pub(crate) use windows::{prefetch, read_exact_at};

#[cfg(unix)]
mod unix {
    use std::fs::File;
    use std::io;
    use std::os::unix::fs::FileExt;

    use memmap2::{Advice, Mmap};

    pub fn prefetch(map: &Mmap, offset: usize, len: usize) {
        // Only a hint: the read that follows reports any real failure.
        let _ = map.advise_range(Advice::WillNeed, offset, len);
    }

    pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        file.read_exact_at(buffer, offset)
    }
}

#[cfg(windows)]
mod windows {
    use std::fs::File;
    use std::io;
    use std::os::windows::fs::FileExt;

    use memmap2::Mmap;
    use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, WIN32_MEMORY_RANGE_ENTRY};
    use windows_sys::Win32::System::Threading::GetCurrentProcess;

    pub fn prefetch(map: &Mmap, offset: usize, len: usize) {
        let start = map[offset..offset + len].as_ptr().cast_mut().cast();
        let range = WIN32_MEMORY_RANGE_ENTRY { VirtualAddress: start, NumberOfBytes: len };
        // SAFETY: the one range lies in a live mapping, and the call changes none of its bytes.
        unsafe { PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0) };
    }

    pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < buffer.len() {
            match file.seek_read(&mut buffer[done..], offset + done as u64)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }
}
