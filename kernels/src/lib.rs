//! The compiled kernels, their names and their parameters. Launching them is `mdtrt-comm`'s job.

#![forbid(unsafe_code)]

mod params;

pub use params::*;

#[repr(align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

static IMAGE: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

/// The major version of the CUDA that compiled the kernels. An older driver cannot load them.
pub const CUDA_MAJOR: i32 = include!(concat!(env!("OUT_DIR"), "/cuda_major"));

/// The fatbin, for `cuModuleLoadData`.
pub fn image() -> &'static [u8] {
    &IMAGE.0
}

/// The types, group sizes and depths that have a [`Variant::Fixed`].
fn fixed() -> impl Iterator<Item = (Element, u32, u32)> {
    const TEAMS: [(u32, u32); 6] = [(2, 1), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1)];
    let of_type = |element| TEAMS.map(|(members, depth)| (element, members, depth));
    [Element::Fp16, Element::Bf16].into_iter().flat_map(of_type)
}

/// What a kernel may assume, from least to most. All variants send and compute the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variant {
    /// Nothing.
    Unaligned,
    /// Every piece or row of every tensor is contiguous, and starts and ends on 16 bytes.
    Aligned,
    /// Also, the group is in ascending order, the grid's spans cover a row exactly once, and the
    /// route has no last slots and no common lines.
    Fixed,
}

/// A kernel of `module.cu`, with the parameters that it takes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Kernel<'a> {
    /// A local copy between two regions.
    Copy(&'a CopyParams),
    /// A collective without a norm. Only an all-reduce can be `two_shot`.
    Pieces { params: &'a PiecesParams, two_shot: bool, variant: Variant },
    /// The fused norm, on a float `element`.
    Norm { params: &'a NormParams, element: Element, two_shot: bool, variant: Variant },
}

impl Kernel<'_> {
    /// Every kernel's symbol, in the order of [`Kernel::index`].
    pub fn symbols() -> impl Iterator<Item = String> {
        let norms = |element: Element, suffix: &str| {
            let element = format!("{element:?}").to_lowercase();
            ["one", "two"].map(|shots| format!("{shots}_shot_norm_{element}{suffix}"))
        };
        let general = ["_unaligned", ""].into_iter().flat_map(move |suffix| {
            let plain = ["pieces", "two_shot"].map(|name| format!("{name}{suffix}"));
            let floats = [Element::Fp32, Element::Fp16, Element::Bf16];
            plain.into_iter().chain(floats.into_iter().flat_map(move |float| norms(float, suffix)))
        });
        let fixed = fixed().flat_map(move |(element, members, depth)| {
            norms(element, &format!("_{members}x{depth}"))
        });
        std::iter::once("copy".into()).chain(general).chain(fixed)
    }

    /// The place among [`Kernel::symbols`] of the fastest kernel that the variant allows.
    pub fn index(self) -> usize {
        /// Pairs of kernels in each general variant: the plain one, and a norm for each float.
        const PAIRS: usize = 4;
        let general = |variant, pair| usize::from(variant >= Variant::Aligned) * PAIRS + pair;
        let (pair, two_shot) = match self {
            Self::Copy(_) => return 0,
            Self::Pieces { two_shot, variant, .. } => (general(variant, 0), two_shot),
            Self::Norm { params: NormParams { route, .. }, element, two_shot, variant } => {
                let key = (element, route.members, route.depth);
                let fixed = fixed().position(|fixed| fixed == key && variant == Variant::Fixed);
                (
                    fixed.map_or(general(variant, 1 + element as usize), |at| 2 * PAIRS + at),
                    two_shot,
                )
            }
        };
        1 + 2 * pair + usize::from(two_shot)
    }

    /// The address of the kernel's one argument.
    pub fn argument(self) -> *const () {
        match self {
            Self::Copy(params) => std::ptr::from_ref(params).cast(),
            Self::Pieces { params, .. } => std::ptr::from_ref(params).cast(),
            Self::Norm { params, .. } => std::ptr::from_ref(params).cast(),
        }
    }
}
