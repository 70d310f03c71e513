//! Spares a call the checks and the planning that one like it has had.
//!
//! That work is most of what mdtrt would add to a launch, and a model's calls mostly differ in
//! nothing but their tags and addresses. The channel remembers, and not each layer, so that this
//! stays in the CPU's cache and a new shape is planned once.

use crate::gpu::Launches;
use crate::validate::validate;
use crate::{Buffer, Call, Collective, DataType, Norm, Quant, Result};

/// Enough for the kinds of call that take turns in a model.
const KINDS: usize = 4;

/// A channel's latest kinds of valid call.
pub(crate) struct Recent {
    kinds: [Kind; KINDS],
    oldest: usize,
}

struct Kind {
    form: Option<Form>,
    ranks: Vec<u32>,
    /// What the transport has made of such a call, if it has a use for this.
    launches: Option<Launches>,
}

impl Recent {
    pub fn new(members: &[u32]) -> Self {
        let unused = |_| Kind { form: None, ranks: members.into(), launches: None };
        Self { kinds: std::array::from_fn(unused), oldest: 0 }
    }

    /// As [`validate`]. Returns the place for the launches of calls like this one.
    pub fn validate(&mut self, call: &Call, members: &[u32]) -> Result<&mut Option<Launches>> {
        let (form, tensors) = split(call);
        let is_like = |it: &Kind| it.form.as_ref() == Some(&form) && it.ranks == call.group.ranks();
        let known = self.kinds.iter().position(is_like);
        if known.is_none() || !are_well_placed(&tensors) {
            validate(call, None, members)?;
        }
        let at = known.unwrap_or_else(|| {
            let at = self.oldest;
            let kind = &mut self.kinds[at];
            (kind.form, kind.launches) = (Some(form), None);
            call.group.ranks().clone_into(&mut kind.ranks);
            self.oldest = (at + 1) % KINDS;
            at
        });
        Ok(&mut self.kinds[at].launches)
    }
}

/// A call's inputs and then its outputs. Those that it lacks are empty.
type Tensors<'a> = [Buffer<'a>; 8];
const FIRST_OUTPUT: usize = 5;

/// All of a call but its group, its tag and its addresses.
#[derive(PartialEq)]
struct Form {
    collective: Collective,
    dtype: DataType,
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
    let Call {
        collective,
        dtype,
        group: _,
        tag: _,
        outer,
        inner,
        input,
        output,
        norm,
        has_product,
    } = *call;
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
    (Form { collective, dtype, piece, has_product, norm, lengths }, tensors)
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
    fn all_but_the_tag_and_the_addresses_is_in_the_form() {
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
            let moved = split(&Call { tag: 1, input: there, output: there, ..*call }).0;
            assert_eq!(calls.iter().position(|other| split(other).0 == moved), Some(at));
        }
    }
}
