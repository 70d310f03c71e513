//! Spares a call the checks and the planning that the one before it has had.
//!
//! A layer's calls mostly differ in nothing but their addresses, and that work is most of what
//! mdtrt adds to a launch.

use crate::gpu::Launches;
use crate::validate::validate;
use crate::{Buffer, Call, Channel, Collective, DataType, Norm, Quant, Result, Stream};

/// A channel in the hands of one layer.
pub struct Caller {
    channel: Channel,
    /// Of the last valid call.
    form: Option<Form>,
    ranks: Vec<u32>,
    /// What the transport has made of that form, if it has a use for this.
    launches: Option<Launches>,
}

impl Caller {
    /// One that has made no call yet.
    pub fn new(channel: Channel) -> Self {
        Self { channel, form: None, ranks: Vec::new(), launches: None }
    }

    /// The channel.
    #[inline]
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// As [`Channel::run`].
    pub fn run(&mut self, call: &Call, stream: Stream) -> Result<()> {
        let (form, tensors) = split(call);
        let repeats = self.form.as_ref() == Some(&form) && self.ranks == call.group.ranks();
        if !repeats || !are_well_placed(&tensors) {
            validate(call, None, self.channel.members())?;
            (self.form, self.launches) = (Some(form), None);
            call.group.ranks().clone_into(&mut self.ranks);
        }
        self.channel.run_valid(call, &mut self.launches, stream)
    }
}

/// A call's inputs and then its outputs. Those that it lacks are empty.
type Tensors<'a> = [Buffer<'a>; 8];
const FIRST_OUTPUT: usize = 5;

/// All of a call but its group and its addresses.
#[derive(PartialEq)]
struct Form {
    collective: Collective,
    dtype: DataType,
    tag: u32,
    piece: [usize; 2],
    has_product: bool,
    norm: Option<NormForm>,
    lengths: [usize; 8],
}

#[derive(PartialEq)]
struct NormForm {
    weight_type: DataType,
    has_bias: bool,
    /// As bits, because 0.0 equals -0.0.
    numbers: [u32; 2],
    /// The output's type, if it is quantised.
    quant: Option<DataType>,
}

// The patterns name every field, so that a new one cannot be left out of the form.
fn split<'a>(call: &Call<'a>) -> (Form, Tensors<'a>) {
    let Call { collective, dtype, group: _, tag, outer, inner, input, output, norm, has_product } =
        *call;
    let none = Buffer::EMPTY;
    let (norm, tensors) = match norm {
        None => (None, [input, none, none, none, none, output, none, none]),
        Some(Norm {
            residual,
            new_residual,
            weight,
            weight_type,
            bias,
            epsilon,
            weight_offset,
            quant,
        }) => {
            let (quant, scale, blocks) = match quant {
                Quant::None => (None, none, none),
                Quant::Fp8 { scale } => (Some(DataType::Fp8), scale, none),
                Quant::Nvfp4 { scale, block_scales } => (Some(DataType::Fp4), scale, block_scales),
            };
            let numbers = [epsilon, weight_offset].map(f32::to_bits);
            let form = NormForm { weight_type, has_bias: bias.is_some(), numbers, quant };
            let bias = bias.unwrap_or(none);
            (Some(form), [input, residual, weight, bias, scale, output, new_residual, blocks])
        }
    };
    let (piece, lengths) = ([outer, inner], tensors.map(Buffer::len));
    (Form { collective, dtype, tag, piece, has_product, norm, lengths }, tensors)
}

/// Whether the addresses are as [`validate`] wants them.
fn are_well_placed(tensors: &Tensors) -> bool {
    let is_missing = |tensor: &Buffer| !tensor.is_empty() && tensor.address().is_null();
    let overlaps = |at: usize| {
        !tensors[at].is_empty() && tensors[..at].iter().any(|other| other.overlaps(tensors[at]))
    };
    !tensors.iter().any(is_missing) && !(FIRST_OUTPUT..tensors.len()).any(overlaps)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Group;

    /// With empty tensors, so that their lengths tell none of these apart.
    #[test]
    fn all_but_the_addresses_is_in_the_form() {
        let (group, bytes) = (&Group::new(vec![0]).unwrap(), [0_u8; 2]);
        // SAFETY: no call runs.
        let [here, there] =
            [0, 1].map(|at| unsafe { Buffer::new((&raw const bytes[at]).cast(), 0) });
        let plain = Call::plain(Collective::AllGather, DataType::Fp16, group, [0, 0], here, here);
        let norm = Norm {
            residual: here,
            new_residual: here,
            weight: here,
            weight_type: DataType::Fp16,
            bias: None,
            epsilon: 0.0,
            weight_offset: 0.0,
            quant: Quant::None,
        };
        let fused = |norm| Call { norm: Some(norm), ..plain };
        let calls = [
            plain,
            Call { collective: Collective::AllToAll, ..plain },
            Call { dtype: DataType::Bf16, ..plain },
            Call { tag: 1, ..plain },
            Call { outer: 1, ..plain },
            Call { inner: 1, ..plain },
            Call { has_product: true, ..plain },
            fused(norm),
            fused(Norm { weight_type: DataType::Fp32, ..norm }),
            fused(Norm { bias: Some(here), ..norm }),
            fused(Norm { epsilon: 1.0, ..norm }),
            fused(Norm { weight_offset: -0.0, ..norm }),
            fused(Norm { quant: Quant::Fp8 { scale: here }, ..norm }),
            fused(Norm { quant: Quant::Nvfp4 { scale: here, block_scales: here }, ..norm }),
        ];
        for (at, call) in calls.iter().enumerate() {
            let moved = split(&Call { input: there, output: there, ..*call }).0;
            assert_eq!(calls.iter().position(|other| split(other).0 == moved), Some(at));
        }
    }
}
