//! A call's [`Header`] as the words that kernels carry.

use mdtrt_kernels::{HEADER_WORDS, Route};

use crate::{Call, Collective, DataType, Fusion, Header, ReduceOp};

pub(super) type Words = [u32; HEADER_WORDS as usize];

/// For a group of at most eight.
pub(super) fn pack(call: &Call) -> Words {
    let op = call.collective.reduce_op().unwrap_or(ReduceOp::Sum);
    let root = call.collective.root().unwrap_or(0);
    let number = Collective::all(op, root).iter().position(|&it| it == call.collective);
    let number = number.expect("`Collective::all` lists every collective");
    let Fusion { has_product, has_bias } = call.fusion();
    let fusion = u8::from(has_product) | u8::from(has_bias) << 1;
    let kind = u32::from_le_bytes([number as u8, op as u8, call.dtype as u8, fusion]);
    let order = call.group.member_indices().fold(0, |order, index| order << 4 | index as u32);
    let halves = |size: usize| [size as u32, (size as u64 >> 32) as u32];
    let ([outer_low, outer_high], [inner_low, inner_high]) =
        (halves(call.outer), halves(call.inner));
    [kind, root, order, call.tag, outer_low, outer_high, inner_low, inner_high]
}

/// `members` are the channel's ranks, ascending.
pub(super) fn unpack(words: Words, members: &[u32]) -> Option<Header> {
    let [kind, root, order, tag, outer_low, outer_high, inner_low, inner_high] = words;
    let [number, op, dtype, fusion] = kind.to_le_bytes();
    let rank_at = |place: usize| members.get((order >> (4 * place) & 0xf) as usize).copied();
    let whole = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
    Some(Header {
        collective: *Collective::all(*ReduceOp::ALL.get(op as usize)?, root)
            .get(number as usize)?,
        fusion: Fusion { has_product: fusion & 1 != 0, has_bias: fusion & 2 != 0 },
        dtype: DataType::from_code(dtype.into())?,
        ranks: (0..members.len()).rev().map(rank_at).collect::<Option<_>>()?,
        tag,
        outer: whole(outer_low, outer_high),
        inner: whole(inner_low, inner_high),
    })
}

/// Makes `route` that of the same call with another `tag`.
pub(super) fn set_tag(route: &mut Route, tag: u32) {
    let [_kind, _root, _order, word, ..] = &mut route.header;
    *word = tag;
    route.signature = signature(&route.header);
}

/// A 62-bit hash, leaving the lowest bit of each word for a tag.
pub(super) fn signature(words: &Words) -> [u32; 2] {
    let hash = words.iter().fold(0u64, |hash, &word| {
        let mixed = (hash ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ mixed >> 29
    });
    [hash as u32 & !1, (hash >> 32) as u32 & !1]
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{Buffer, Group, Norm, Quant};

    #[test]
    fn headers_survive_packing_and_each_has_its_own_signature() {
        let orders = [vec![9, 2, 4], vec![2, 9, 4], vec![7, 6, 5, 4, 3, 2, 1, 9]];
        // SAFETY: an empty buffer may be null.
        let empty = unsafe { Buffer::new(std::ptr::null(), 0) };
        let biased = Norm {
            residual: empty,
            new_residual: empty,
            weight: empty,
            weight_type: DataType::Fp32,
            bias: Some(empty),
            epsilon: 0.0,
            weight_offset: 0.0,
            quant: Quant::None,
        };
        let variations = [
            (0, 0, 0, false, None),
            (1, 0, 0, false, None),
            (0, 1, 1 << 33, false, None),
            (0, 1 << 33, 1, false, None),
            (0, 0, 0, true, None),
            (0, 0, 0, false, Some(biased)),
        ];
        let mut signatures = HashSet::new();
        for group in orders.map(|ranks| Group::new(ranks).unwrap()) {
            for collective in Collective::all(ReduceOp::Max, 9) {
                for dtype in DataType::ALL {
                    for (tag, outer, inner, has_product, norm) in variations {
                        let (group, input, output) = (&group, empty, empty);
                        let call = Call {
                            collective,
                            dtype,
                            group,
                            tag,
                            outer,
                            inner,
                            input,
                            output,
                            norm,
                            has_product,
                        };
                        assert_eq!(unpack(pack(&call), group.members()), Some(call.header()));
                        let mut route =
                            Route { header: pack(&Call { tag: 7, ..call }), ..Route::default() };
                        set_tag(&mut route, tag);
                        assert_eq!(
                            (route.header, route.signature),
                            (pack(&call), signature(&pack(&call)))
                        );
                        assert!(signatures.insert(signature(&pack(&call))), "{}", call.header());
                    }
                }
            }
        }
    }
}
