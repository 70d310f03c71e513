//! The one list of kernels. The build writes their entry points from it, and the host finds them in it.

use crate::params::Element;

/// What a kernel may assume of its tensors, from least to most. All send and compute the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alignment {
    /// Nothing.
    None,
    /// Every row, and every run of every piece, starts and ends on 16 bytes. A tensor whose pieces have
    /// runs is shorter than 4 GiB.
    Vectors,
    /// Also, the group has this size and is in ascending order, and the route has these lines per rank,
    /// no last slots and no common lines. Data only moves, or is summed as floats. A row takes one pass,
    /// and in a one-shot the grid takes all rows at once.
    #[allow(missing_docs)]
    Tuned { members: u32, lines_per_rank: u32 },
}

/// One kernel. Each takes the parameters that its description names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Variant {
    /// A local copy between two regions: `CopyParams`.
    Copy,
    /// Adds one region to another: `MapParams`.
    Add,
    /// Turns floats into integers that are ordered alike: `MapParams`.
    ToKeys,
    /// Turns them back: `MapParams`.
    FromKeys,
    /// What comes before a call on NCCL: `GuardParams`.
    BeginGuard,
    /// What comes after it: `GuardParams`.
    EndGuard,
    /// What comes after a call that is summed in chunks: `PoisonParams`.
    Poison,
    /// Turns NVFP4 into bf16: `DequantizeParams`.
    Dequantize,
    /// Lays out NVFP4's block scales for cuBLASLt: `SwizzleParams`.
    Swizzle,
    /// Applies a GEMM's scales to its result: `ScaleParams`.
    Scale,
    /// A collective without a norm: `PiecesParams`.
    Pieces { two_shot: bool, alignment: Alignment },
    /// The fused norm: `NormParams`. Unless it `is_modulated`, it is an RMSNorm with one row of weights,
    /// no shift and no gate.
    Norm { is_modulated: bool, element: Element, two_shot: bool, alignment: Alignment },
}

/// Every kernel that is built.
pub fn variants() -> Vec<Variant> {
    use Variant::*;
    const GROUP_SHAPES: [(u32, u32); 6] = [(2, 1), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1)];
    let mut all = vec![Copy, Add, ToKeys, FromKeys, BeginGuard, EndGuard];
    all.extend([Poison, Dequantize, Swizzle, Scale]);
    for two_shot in [false, true] {
        let norms = |element, alignment| {
            [false, true].map(|is_modulated| Norm { is_modulated, element, two_shot, alignment })
        };
        for alignment in [Alignment::None, Alignment::Vectors] {
            all.push(Pieces { two_shot, alignment });
            all.extend(
                [Element::Fp32, Element::Fp16, Element::Bf16]
                    .into_iter()
                    .flat_map(|it| norms(it, alignment)),
            );
        }
        for (members, lines_per_rank) in GROUP_SHAPES {
            let alignment = Alignment::Tuned { members, lines_per_rank };
            all.push(Pieces { two_shot, alignment });
            all.extend(
                [Element::Fp16, Element::Bf16].into_iter().flat_map(|it| norms(it, alignment)),
            );
        }
    }
    all
}

/// A kernel as CUDA C++ sees it.
pub struct EntryPoint {
    /// Its name in the module.
    pub symbol: String,
    /// The type of its one parameter, `p`.
    pub params: &'static str,
    /// The statement that it runs.
    pub body: String,
}

impl Variant {
    /// How the kernel is named and made.
    pub fn entry_point(self) -> EntryPoint {
        let simple = |name: &str, params| (name.to_owned(), params, format!("run_{name}(p)"));
        let (symbol, params, body) = match self {
            Self::Copy => simple("copy", "CopyParams"),
            Self::Add => simple("add", "MapParams"),
            Self::ToKeys => simple("to_keys", "MapParams"),
            Self::FromKeys => simple("from_keys", "MapParams"),
            Self::BeginGuard => simple("begin_guard", "GuardParams"),
            Self::EndGuard => simple("end_guard", "GuardParams"),
            Self::Poison => simple("poison", "PoisonParams"),
            Self::Dequantize => simple("dequantize", "DequantizeParams"),
            Self::Swizzle => simple("swizzle", "SwizzleParams"),
            Self::Scale => simple("scale", "ScaleParams"),
            Self::Pieces { two_shot, alignment } => {
                let name = if two_shot { "two_shot" } else { "pieces" };
                let (suffix, is_aligned, group) = alignment.spelling();
                let body = format!("run_{name}<{group}, {is_aligned}>(p)");
                (format!("{name}{suffix}"), "PiecesParams", body)
            }
            Self::Norm { is_modulated, element, two_shot, alignment } => {
                let (suffix, is_aligned, group) = alignment.spelling();
                // A plain norm fits into the instruction cache anyway, and a general one never does.
                let is_compact = is_modulated && matches!(alignment, Alignment::Tuned { .. });
                let (shots, algorithm) = match two_shot {
                    true => ("two", format!("TwoShot<{group}, {is_compact}>")),
                    false => ("one", format!("OneShot<{group}>")),
                };
                let kind = if is_modulated { "modulated_" } else { "" };
                let body = match alignment {
                    Alignment::Tuned { .. } if !two_shot => {
                        format!("run_decode<{element:?}, {group}, {is_modulated}>(p)")
                    }
                    _ => {
                        format!(
                            "run_norm<{element:?}, {algorithm}, {is_aligned}, {is_modulated}>(p)"
                        )
                    }
                };
                (
                    format!("{shots}_shot_{kind}norm_{element:?}{suffix}").to_lowercase(),
                    "NormParams",
                    body,
                )
            }
        };
        EntryPoint { symbol, params, body }
    }
}

impl Alignment {
    /// The end of a symbol, whether tensors are aligned, and the C++ for the group.
    fn spelling(self) -> (String, bool, String) {
        match self {
            Self::None => ("_unaligned".into(), false, "AnyGroupShape".into()),
            Self::Vectors => (String::new(), true, "AnyGroupShape".into()),
            Self::Tuned { members, lines_per_rank } => {
                let group = format!("FixedGroupShape<{members}, {lines_per_rank}>");
                (format!("_{members}x{lines_per_rank}"), true, group)
            }
        }
    }
}
