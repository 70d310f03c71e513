//! What the members of a call compare: as a value for sockets and errors, and as words for kernels.

use std::fmt;

use mdtrt_kernels::HEADER_WORDS;
use serde::{Deserialize, Serialize};

use crate::{CallDesc, CallLayout, Local, QuantKind};

/// What tells apart calls of one description.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallId {
    /// Stands for the layer.
    pub tag: u32,
    /// Stands for the build of the model, or is 0.
    pub model: u32,
}

/// All that the members of a call must agree on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    desc: CallDesc,
    id: CallId,
    ranks: Vec<u32>,
}

impl Header {
    /// For a group of `ranks`, in this order.
    pub fn new(desc: &CallDesc, id: CallId, ranks: Vec<u32>) -> Self {
        Self { desc: CallDesc { local: Local::default(), ..*desc }, id, ranks }
    }

    pub(crate) fn model(&self) -> u32 {
        self.id.model
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { desc, id: CallId { tag, model }, ranks } = self;
        let CallDesc { collective, dtype, shape, axis, fusion, .. } = desc;
        write!(f, "{} of {dtype} {shape:?} (group {ranks:?}, tag {tag}", desc.title())?;
        let mut add = |is_shown: bool, text: fmt::Arguments| match is_shown {
            true => write!(f, ", {text}"),
            false => Ok(()),
        };
        add(*model != 0, format_args!("model {model}"))?;
        add(collective.has_axis(), format_args!("axis {axis}"))?;
        desc.concat_axis.iter().try_for_each(|it| add(true, format_args!("concat_axis {it}")))?;
        add(fusion.has_bias, format_args!("with a bias"))?;
        if let Some(norm) = fusion.norm {
            add(true, format_args!("epsilon {:?}", norm.epsilon))?;
            add(norm.has_shift, format_args!("with a shift"))?;
            add(norm.has_gate, format_args!("with a gate"))?;
            let offset = norm.weight_offset;
            add(offset.get() != 0.0, format_args!("weight_offset {offset:?}"))?;
            add(norm.quant != QuantKind::None, format_args!("quant {}", norm.quant.name()))?;
        }
        f.write_str(")")
    }
}

pub(crate) type Words = [u32; HEADER_WORDS as usize];

/// The words before the description: the tag, the model and the group's order code.
const PREFIX_WORDS: usize = 3;
const DESC_BYTES: usize = (HEADER_WORDS as usize - PREFIX_WORDS) * size_of::<u32>();

/// A header as kernels carry it. It serves every call of one layout.
#[derive(Clone, Copy)]
pub(crate) struct Packed {
    words: Words,
    /// Of all but the identity.
    hash: u64,
}

impl Packed {
    pub fn new(layout: &CallLayout) -> Self {
        let (mut bytes, mut words) = ([0; DESC_BYTES], Words::default());
        // Lengths are written in as few bytes as they need, and their product is bounded.
        postcard::to_slice(&layout.desc, &mut bytes).expect("room for any description");
        words[PREFIX_WORDS - 1] = layout.group.order_code();
        for (word, bytes) in words[PREFIX_WORDS..].iter_mut().zip(bytes.as_chunks().0) {
            *word = u32::from_le_bytes(*bytes);
        }
        Self { words, hash: hash(0, words) }
    }

    /// The words of the call with this identity, and a hash of them in two words whose lowest bits
    /// are clear.
    #[inline]
    pub fn with(&self, CallId { tag, model }: CallId) -> (Words, [u32; 2]) {
        let (mut words, hash) = (self.words, hash(self.hash, [tag, model]));
        [words[0], words[1]] = [tag, model];
        (words, [hash as u32 & !1, (hash >> 32) as u32 & !1])
    }
}

/// `ranks_of` gives the group that has an order code.
pub(crate) fn unpack(words: Words, ranks_of: impl Fn(u32) -> Option<Vec<u32>>) -> Option<Header> {
    let [tag, model, order, desc @ ..] = words;
    let desc = postcard::from_bytes(desc.map(u32::to_le_bytes).as_flattened()).ok()?;
    Some(Header { desc, id: CallId { tag, model }, ranks: ranks_of(order)? })
}

pub(super) fn hash(start: u64, words: impl IntoIterator<Item = u32>) -> u64 {
    words.into_iter().fold(start, |hash, word| {
        let mixed = (hash ^ u64::from(word) ^ 1 << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ mixed >> 29
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{
        Collective, DataType, Fusion, Group, Norm, NormKind, Operand, ReduceOp, Scalar, Shape,
    };

    fn descs() -> Vec<CallDesc> {
        // The last two take the most bytes.
        let shapes: [&[i64]; 6] = [
            &[24, 48],
            &[48, 24, 16],
            &[24, 48, 16],
            &[0, 1 << 40],
            &[72, 72, 72, 72, 72, 72, 72, 1 << 16],
            &[24 << 40, 0, 0, 0, 0, 0, 0, 1 << 14],
        ];
        let norm = Norm::default();
        let norms = [
            norm,
            Norm { epsilon: Scalar::new(1e-6), ..norm },
            Norm { weight_offset: Scalar::new(1e-6), ..norm },
            Norm { kind: NormKind::Layer, ..norm },
            Norm { has_shift: true, ..norm },
            Norm { has_gate: true, ..norm },
            Norm { quant: QuantKind::Fp8, ..norm },
            Norm { quant: QuantKind::Nvfp4, ..norm },
        ];
        let mut descs = Vec::new();
        for shape in shapes.map(|dims| Shape::new(dims).unwrap()) {
            for collective in Collective::all(ReduceOp::Max, u32::MAX) {
                for dtype in [DataType::Fp16, DataType::Bf16] {
                    descs.push(CallDesc::plain(collective, dtype, shape));
                }
            }
            descs.push(CallDesc { axis: 1, ..descs[descs.len() - 3] });
            let exchange = CallDesc::plain(Collective::AllToAll, DataType::Fp16, shape);
            descs.push(CallDesc { concat_axis: Some(1), ..exchange });
            let sum = CallDesc::plain(Collective::SUM, DataType::Fp32, shape);
            for norm in norms.map(Some).into_iter().chain([None]) {
                for [has_gemm, has_bias] in [[false, false], [false, true], [true, true]] {
                    descs.push(CallDesc { fusion: Fusion { has_gemm, has_bias, norm }, ..sum });
                }
            }
        }
        descs
    }

    #[test]
    fn headers_survive_packing_and_each_has_its_own_hash_and_text() {
        let last = u32::MAX;
        let orders = [vec![2, 4, last], vec![last, 2, 4], vec![7, 6, 5, 4, 3, 2, 1, last]];
        let (mut hashes, mut texts) = (HashSet::new(), HashSet::new());
        for group in orders.map(|ranks| Group::new(ranks).unwrap()) {
            for desc in descs() {
                let packed = Packed::new(&CallLayout::new(&desc, &group).unwrap());
                for (tag, model) in [(0, 0), (1, 0), (0, 1)] {
                    let (id, ranks) = (CallId { tag, model }, group.ranks().into());
                    let ((words, hash), header) = (packed.with(id), Header::new(&desc, id, ranks));
                    assert!(hashes.insert(hash) && texts.insert(header.to_string()), "{header}");
                    let ranks_of = |code| Group::decode_order(code, group.members());
                    assert_eq!(unpack(words, ranks_of), Some(header));
                }
            }
        }
    }

    #[test]
    fn members_may_differ_in_what_is_local() {
        let (group, id) = (Group::new(vec![0]).unwrap(), CallId::default());
        let fusion = Fusion { has_gemm: true, has_bias: false, norm: Some(Norm::default()) };
        let sum = CallDesc::plain(Collective::SUM, DataType::Fp32, Shape::new(&[16]).unwrap());
        let wide = [Operand::Weight].into_iter().collect();
        let other = Local { gemm_type: DataType::Fp8, k: 32, wide, has_token: true, ..sum.local };
        let [first, second] = [Local::default(), other].map(|local| {
            let desc = CallDesc { fusion, local, ..sum };
            let packed = Packed::new(&CallLayout::new(&desc, &group).unwrap());
            (packed.with(id), Header::new(&desc, id, vec![0]))
        });
        assert_eq!(first, second);
    }

    #[test]
    fn the_orders_of_a_large_group_have_their_own_codes() {
        let rotated =
            |by: u32| Group::new((0..100).map(|rank| (rank + by) % 100).collect()).unwrap();
        assert_eq!(HashSet::<_>::from_iter((0..100).map(|by| rotated(by).order_code())).len(), 100);
    }
}
