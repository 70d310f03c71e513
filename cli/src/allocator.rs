//! Ends the command with a message when the system refuses memory. Rust would abort.

use std::alloc::{GlobalAlloc, Layout, System};

use nix::libc;

#[global_allocator]
static ALLOCATOR: Explaining = Explaining;

struct Explaining;

// SAFETY: every call goes to the system's allocator, and nothing here allocates or unwinds.
unsafe impl GlobalAlloc for Explaining {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the terms are the same.
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn or_exit(memory: *mut u8) -> *mut u8 {
    const MESSAGE: &str =
        "mdtrt: out of memory; try smaller sizes, or raise the limits in `ulimit -a`\n";
    if memory.is_null() {
        // SAFETY: the message has this length, and `_exit` runs no handler that could allocate.
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(1);
        }
    }
    memory
}
