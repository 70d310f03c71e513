//! Runs a plugin on the tensors that C and C++ callers pass.

use std::ffi::c_void;

use arrayvec::ArrayVec;
use mdtrt_comm::{Buffer, Error, Result, Stream, World};
use mdtrt_plugins::{MAX_TENSORS, Plugin, TensorDesc};

/// Something about each input, or each output, on the stack.
type Side<T> = ArrayVec<T, MAX_TENSORS>;

/// A tensor's type and shape as a caller gives them.
#[derive(Clone, Copy)]
pub struct Unchecked<'a> {
    pub type_code: i32,
    pub dim_count: i32,
    pub dims: &'a [i64],
}

impl<'a> Unchecked<'a> {
    #[inline]
    pub fn used_dims(self) -> Result<&'a [i64]> {
        let (count, most) = (self.dim_count, self.dims.len());
        self.dims_in_range().ok_or_else(|| {
            Error::invalid(format!("a tensor has {count} dimensions; 0 to {most} are allowed"))
        })
    }

    #[inline(always)]
    pub fn check(self) -> Result<TensorDesc> {
        TensorDesc::new(self.type_code, self.used_dims()?)
    }

    fn dims_in_range(self) -> Option<&'a [i64]> {
        self.dims.get(..usize::try_from(self.dim_count).ok()?)
    }

    #[inline]
    fn is(self, desc: &TensorDesc) -> bool {
        self.type_code == desc.dtype as i32
            && self.dims_in_range().is_some_and(|dims| desc.shape.has_dims(dims))
    }
}

/// A call's inputs or its outputs: each one's description and address.
pub trait Given<'a>: ExactSizeIterator<Item = (Unchecked<'a>, *const c_void)> + Clone {}

impl<'a, T: ExactSizeIterator<Item = (Unchecked<'a>, *const c_void)> + Clone> Given<'a> for T {}

/// Queues `plugin`'s call. Types and shapes are checked only when they change.
///
/// # Safety
/// Each address is null or meets the terms of [`Buffer::new`] for its description, and `stream`
/// meets those of [`Stream::new`].
pub unsafe fn enqueue<'a>(
    plugin: &mut Plugin,
    inputs: impl Given<'a>,
    outputs: impl Given<'a>,
    stream: *mut c_void,
) -> Result<()> {
    let [read, written] = match plugin.prepared() {
        Some(last) if are(inputs.clone(), last[0]) && are(outputs.clone(), last[1]) => last,
        _ => prepare(plugin, inputs.clone().map(|it| it.0), outputs.clone().map(|it| it.0))?,
    };
    let (mut sources, mut targets) = (Side::new(), Side::new());
    // SAFETY: as the caller promises; the prepared descriptions are now the given ones.
    let stream = unsafe {
        locate(&mut sources, read, inputs)?;
        locate(&mut targets, written, outputs)?;
        Stream::new(stream)
    };
    plugin.enqueue_prepared(&sources, &targets, stream)
}

/// Marks `outputs` as holding no result.
///
/// # Safety
/// As for [`enqueue`].
pub unsafe fn poison<'a>(
    world: &World,
    outputs: impl Given<'a>,
    stream: *mut c_void,
) -> Result<()> {
    outputs.into_iter().try_for_each(|(desc, address)| {
        let desc = desc.check()?;
        // SAFETY: as the caller promises.
        let (buffer, stream) =
            unsafe { (Buffer::new(address, desc.bytes()?), Stream::new(stream)) };
        world.poison(buffer, desc.dtype, stream)
    })
}

/// [`Plugin::prepare`] for descriptions as a caller gives them.
pub fn prepare<'a, 'p>(
    plugin: &'p mut Plugin,
    inputs: impl Iterator<Item = Unchecked<'a>>,
    outputs: impl Iterator<Item = Unchecked<'a>>,
) -> Result<[&'p [TensorDesc]; 2]> {
    let (mut read, mut written) = (Side::new(), Side::new());
    describe(&mut read, "input", inputs)?;
    describe(&mut written, "output", outputs)?;
    plugin.prepare(read.iter(), written.iter())
}

fn are<'a>(given: impl Given<'a>, descs: &[TensorDesc]) -> bool {
    given.len() == descs.len() && given.zip(descs).all(|((given, _), desc)| given.is(desc))
}

fn describe<'a>(
    descs: &mut Side<TensorDesc>,
    side: &str,
    given: impl Iterator<Item = Unchecked<'a>>,
) -> Result<()> {
    for (index, desc) in given.enumerate() {
        let desc = desc.check().map_err(|error| named(error, side, index))?;
        desc.bytes().map_err(|error| named(error, side, index))?;
        if descs.is_full() {
            return Err(Error::invalid(format!("no plugin has over {MAX_TENSORS} {side}s")));
        }
        descs.push(desc);
    }
    Ok(())
}

/// # Safety
/// Each given address is null or meets the terms of [`Buffer::new`] for its one of `descs`.
#[inline(always)]
unsafe fn locate<'a>(
    buffers: &mut Side<Buffer>,
    descs: &[TensorDesc],
    given: impl Given<'a>,
) -> Result<()> {
    for ((_, address), desc) in given.zip(descs) {
        let bytes = desc.bytes()?;
        // SAFETY: as the caller promises.
        buffers.push(unsafe { Buffer::new(address, bytes) });
    }
    Ok(())
}

#[cold]
fn named(error: Error, side: &str, index: usize) -> Error {
    error.within(format_args!("{side} {index}"))
}
