//! One collective call, as every transport sees it.
//!
//! A [`CallDesc`] says what the call does. Checked against a group it is a [`CallLayout`], and with
//! an identity and addresses a [`Call`].

mod collective;
mod desc;
mod group;
pub(crate) mod header;
mod layout;
mod operands;
mod shape;
mod types;

use std::marker::PhantomData;
use std::ops::{Deref, Range};

pub use collective::Collective;
pub use desc::{CallDesc, Fusion, Local, NVFP4_BLOCK, Norm, NormKind, Scalar};
pub use group::Group;
pub use header::{CallId, Header};
pub use layout::CallLayout;
pub use operands::{Extent, Operand, Operands};
pub use shape::{MAX_DIMS, Shape};
pub use types::{DataType, ReduceOp};

use crate::{Buffer, Error, Result};

/// One member's side of a collective. Its tensors have the layout's lengths, and no output
/// overlaps another tensor.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    layout: &'a CallLayout,
    pub(crate) id: CallId,
    /// By operand, and null for those that the call lacks.
    addresses: [*mut u8; Operand::COUNT],
    tensors: PhantomData<Buffer<'a>>,
}

impl<'a> Call<'a> {
    /// The tensors come in the order of [`CallDesc::operands`]. Allocates only to refuse.
    #[inline]
    pub fn new(
        layout: &'a CallLayout,
        id: CallId,
        inputs: &[Buffer<'a>],
        outputs: &[Buffer<'a>],
    ) -> Result<Self> {
        let operands = layout.operands;
        if [inputs.len(), outputs.len()] != [operands.inputs().len(), operands.outputs().len()] {
            return Err(refusal(format_args!("the call takes other tensors than were given")));
        }
        let mut addresses = [std::ptr::null_mut(); Operand::COUNT];
        // Each side in a loop of its own, which takes fewer instructions than a chain.
        for (side, buffers) in [(operands.inputs(), inputs), (operands.outputs(), outputs)] {
            for (operand, buffer) in side.zip(buffers) {
                let (has, needs) = (buffer.len(), layout.bytes(operand));
                if has != needs || needs > isize::MAX as usize {
                    let name = operand.name();
                    return Err(refusal(format_args!("{name} has {has} bytes, and not {needs}")));
                }
                if has > 0 && buffer.address().is_null() {
                    return Err(refusal(format_args!("{} is a null pointer", operand.name())));
                }
                addresses[operand as usize] = buffer.address();
            }
        }
        for (index, output) in outputs.iter().enumerate() {
            let mut earlier = inputs.iter().chain(&outputs[..index]);
            if let Some(at) = earlier.position(|other| other.overlaps(*output)) {
                let name = |at| operands.map(Operand::name).nth(at).unwrap_or_default();
                let (name, other) = (name(inputs.len() + index), name(at));
                return Err(refusal(format_args!(
                    "{name} overlaps {other}; give it its own memory"
                )));
            }
        }
        Ok(Self { layout, id, addresses, tensors: PhantomData })
    }

    /// A sum of `tensor` into itself, which only the kernels of `peer` can run.
    pub(crate) fn in_place(layout: &'a CallLayout, tensor: Buffer<'a>) -> Self {
        assert_eq!(
            layout.desc,
            CallDesc::plain(Collective::SUM, layout.desc.dtype, layout.desc.shape)
        );
        let mut addresses = [std::ptr::null_mut(); Operand::COUNT];
        addresses[Operand::Y as usize] = tensor.address();
        Self { layout, id: CallId::default(), addresses, tensors: PhantomData }.with_x(tensor)
    }

    /// What all members must agree on.
    pub fn header(&self) -> Header {
        Header::new(&self.desc, self.id, self.group.ranks().into())
    }

    /// 0 if the call lacks `operand`.
    pub(crate) fn address(&self, operand: Operand) -> u64 {
        self.addresses[operand as usize].addr() as u64
    }

    /// Empty if the call lacks `operand`.
    pub(crate) fn buffer(&self, operand: Operand) -> Buffer<'a> {
        let address = self.addresses[operand as usize];
        let bytes = if address.is_null() { 0 } else { self.bytes(operand) };
        // SAFETY: these are the bytes of a buffer that the call was given.
        unsafe { Buffer::new(address.cast(), bytes) }
    }

    /// Each output, with its type.
    pub(crate) fn outputs(&self) -> impl Iterator<Item = (Buffer<'a>, DataType)> {
        self.operands.outputs().map(|it| (self.buffer(it), self.desc.dtype_of(it)))
    }

    /// The same call with x in `buffer`, which may be an output: GPU kernels work in place.
    pub(crate) fn with_x(mut self, buffer: Buffer<'a>) -> Self {
        assert_eq!(buffer.len(), self.bytes(Operand::X), "a buffer that holds x");
        self.addresses[Operand::X as usize] = buffer.address();
        self
    }

    /// The part of `operand` that goes with one row of a fused call.
    pub(crate) fn row(&self, operand: Operand, row: usize) -> Buffer<'a> {
        assert!(self.desc.fusion.is_some() && row < self.outer, "a row of the call");
        let all = self.buffer(operand);
        let (index, parts) = match operand.extent() {
            Extent::LikeX | Extent::Result | Extent::GemmRows | Extent::Blocks => (row, self.outer),
            Extent::GemmRowBlocks => (row, self.outer),
            Extent::GemmRowScales if self.desc.local.per_row.has(operand) => (row, self.outer),
            Extent::NormParameter => {
                self.batch_rows(operand).map_or((0, 1), |rows| (row / rows, self.outer / rows))
            }
            Extent::GemmWeights | Extent::Row | Extent::One => (0, 1),
            Extent::GemmRowScales | Extent::GemmWeightScales | Extent::GemmWeightBlocks => (0, 1),
        };
        let bytes = all.len() / parts;
        // SAFETY: the part lies within the buffer.
        unsafe { Buffer::new(all.address().wrapping_add(index * bytes).cast(), bytes) }
    }

    /// Runs `work` on the part of a fused call that covers `rows`, which are not empty.
    pub(crate) fn with_rows(
        &self,
        rows: Range<usize>,
        work: impl FnOnce(Call) -> Result<()>,
    ) -> Result<()> {
        assert!(rows.end <= self.outer, "rows of the call");
        let shape = Shape::new(&[rows.len() as i64, self.inner as i64])?;
        let layout = &CallLayout::new(&CallDesc { shape, ..self.desc }, &self.group)?;
        let mut addresses = self.addresses;
        for operand in self.operands.chain([Operand::X]) {
            addresses[operand as usize] = self.row(operand, rows.start).address();
        }
        work(Call { layout, addresses, ..*self })
    }

    /// Runs `work` on the sum alone of a fused call, from its x into its x.
    pub(crate) fn with_only_sum(&self, work: impl FnOnce(Call) -> Result<()>) -> Result<()> {
        let mut desc = CallDesc::plain(Collective::SUM, self.desc.dtype, self.desc.shape);
        desc.local.has_token = self.desc.local.has_token;
        let (layout, mut addresses) = (&CallLayout::new(&desc, &self.group)?, self.addresses);
        addresses[Operand::Y as usize] = addresses[Operand::X as usize];
        work(Call { layout, addresses, ..*self })
    }
}

impl Deref for Call<'_> {
    type Target = CallLayout;

    fn deref(&self) -> &CallLayout {
        self.layout
    }
}

#[cold]
fn refusal(cause: std::fmt::Arguments) -> Error {
    Error::invalid(cause.to_string())
}

#[cfg(test)]
impl CallLayout {
    /// A call on `dims`, along the last axis if it has one, with nothing fused.
    pub(crate) fn plain(
        collective: Collective,
        dtype: DataType,
        dims: &[usize],
        of: &Group,
    ) -> Self {
        let shape = Shape::new(&Vec::from_iter(dims.iter().map(|&dim| dim as i64))).unwrap();
        let axis = if collective.has_axis() { dims.len() as u8 - 1 } else { 0 };
        Self::new(&CallDesc { axis, ..CallDesc::plain(collective, dtype, shape) }, of).unwrap()
    }

    /// The call with these inputs and then outputs.
    pub(crate) fn call<'a>(&'a self, tensors: &[Buffer<'a>]) -> Call<'a> {
        let (inputs, outputs) = tensors.split_at(self.operands.inputs().len());
        Call::new(self, CallId::default(), inputs, outputs).unwrap()
    }
}
