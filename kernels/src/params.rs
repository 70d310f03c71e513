//! What the host and the kernels share. The build turns this file into `params.h`.
//!
//! Addresses are integers, because they belong to the GPU. `link.cuh` explains the terms.

use serde::{Deserialize, Serialize};

/// The threads of a warp.
pub const LANES: u32 = 32;
/// The bytes that one lane moves at once.
pub const VECTOR_BYTES: u32 = 16;
/// One vector from each lane.
pub const LINE_BYTES: u32 = LANES * VECTOR_BYTES;
/// The lines that a warp holds and exchanges in one step. Also the most members of a channel.
pub const SLOTS: u32 = 8;
/// What travels beside a line.
pub const LINE_HEADER_BYTES: u32 = 16;
/// Where a mailbox's line headers start, after both halves' lines.
pub const LINE_HEADERS_AT: u32 = 2 * SLOTS * LINE_BYTES;
/// One warp's mailbox.
pub const MAILBOX_BYTES: u32 = LINE_HEADERS_AT + 2 * SLOTS * LINE_HEADER_BYTES;
/// The words in which a warp keeps its phase bits between calls: for each lane a pair, for its lines
/// and its line header, and after those pairs one for its common lines.
pub const PHASE_WORDS: u32 = 3 * LANES;
/// The words that describe a call in a fault report.
pub const HEADER_WORDS: u32 = 16;
/// The room for one member's header after a fault. Each word travels beside a flag.
pub const FAULT_RECORD_BYTES: u32 = 8 * HEADER_WORDS;
/// Where the mailboxes start in what a member shares, after each member's fault record.
pub const MAILBOXES_AT: u32 = SLOTS * FAULT_RECORD_BYTES;
/// The most warps in a block: half of what a multiprocessor holds.
pub const BLOCK_WARPS: u32 = 8;
/// The most blocks in a cluster.
pub const CLUSTER_BLOCKS: u32 = 8;
/// The most lines of a row that the norm takes in one pass.
pub const PASS_LINES: u32 = 128;
/// A row's board: a count of its readers, and for each line two floats, each beside a mark.
pub const BOARD_BYTES: u32 = 8 + 16 * PASS_LINES;

/// The type of the values that a kernel combines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Element {
    #[default]
    Fp32,
    Fp16,
    Bf16,
    Int8,
    Int32,
    Int64,
}

/// How the members' lines combine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Combine {
    /// They only move.
    #[default]
    Keep,
    Sum,
    Prod,
    Min,
    Max,
    Avg,
}

/// How the norm's result is stored. The input `scale` is one fp32 dequantisation scale.
///
/// Quantising starts from y rounded to the data's type. Casts round to nearest even and saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u32)]
pub enum QuantKind {
    /// In the data's type.
    #[default]
    None,
    /// As `e4m3(y / scale)`.
    Fp8,
    /// For each block of 16 values, `b = e4m3(max|y| / 6 / scale)`, and each value as
    /// `e2m1(y / (b * scale))`. Values are 0 where `b` is 0 or NaN; `b` is NaN if any y is.
    Nvfp4,
}

impl QuantKind {
    /// The name that users see.
    pub const fn name(self) -> &'static str {
        ["none", "fp8", "nvfp4"][self as usize]
    }
}

/// [`Counters::health`] of a channel that works.
pub const HEALTHY: u32 = 0;
/// [`Counters::health`] once a warp or the host has taken on the report of a fault.
pub const FAILED: u32 = 1;
/// [`Counters::health`] as the host sets it, to fail whatever call comes next.
pub const REVOKED: u32 = 2;

/// [`Status::fault`]: a member's data did not come in time.
pub const FAULT_TIMEOUT: u32 = 1;
/// [`Status::fault`]: a member left before sending its data.
pub const FAULT_LEFT: u32 = 2;
/// [`Status::fault`]: a member is in another call.
pub const FAULT_MISMATCH: u32 = 3;
/// [`Status::fault`]: another kernel is using the channel.
pub const FAULT_IN_USE: u32 = 4;
/// [`Status::fault`]: the channel was [`REVOKED`].
pub const FAULT_REVOKED: u32 = 5;

/// [`Status::departed`] once the group has failed on the host, which then needs no report.
pub const HOST_FAILED: u32 = 0xffff_ffff;

/// A channel's words in its own GPU's memory. No other member touches them.
#[repr(C)]
pub struct Counters {
    /// The calls started so far.
    pub calls: u64,
    /// [`HEALTHY`], [`FAILED`] or [`REVOKED`].
    pub health: u32,
}

/// A channel's words in mapped host memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Status {
    /// From the host: a bit for each member, by index, that will send nothing more.
    pub departed: u32,
    /// From a kernel, after the fields below: 0 or a `FAULT_*`.
    pub fault: u32,
    /// The index of the member at fault.
    pub member: u32,
    /// Whether `theirs` arrived.
    pub has_theirs: u32,
    /// The failed call's number, from 1.
    pub call: u64,
    /// This member's [`Route::header`].
    pub mine: [u32; HEADER_WORDS as usize],
    /// That of `member`, after a mismatch.
    pub theirs: [u32; HEADER_WORDS as usize],
}

/// Where one call's slots come from and go to.
///
/// Slot `position * lines_per_rank + i` holds the i-th line for or from the member at `position`.
///
/// A kernel pays for each cache line of its parameters that it touches. So what the tuned kernels read
/// comes last, beside the call's own fields.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Route {
    /// What the call is. Only the host reads it.
    pub header: [u32; HEADER_WORDS as usize],
    /// For each slot, where its member's warp 0 writes a common line in the first half of its own
    /// mailbox. Only if `writes_once`.
    pub common_in: [u64; SLOTS as usize],
    /// For each slot, its mailbox slot on this member. A permutation.
    pub mailbox_slot: [u32; SLOTS as usize],
    /// The [`Status`].
    pub status: u64,
    /// [`BOARD_BYTES`] for each row of a norm, on GPUs without clusters.
    pub boards: u64,
    /// How long one step may wait.
    pub timeout_ns: u64,
    /// The group's size.
    pub members: u32,
    /// Slots for each member in this call: 1, 2 or 4.
    pub lines_per_rank: u32,
    /// Shifting a mailbox slot right by this gives its member's index.
    pub member_shift: u32,
    /// A bit for each member's first slot.
    pub first_slots: u32,
    /// A bit for each slot that is sent after all the others.
    pub last_slots: u32,
    /// Whether lines that all members get alike are written once, as common lines.
    pub writes_once: u32,
    /// Fills the slots after a fault.
    pub poison: u32,
    /// This member's position in the group.
    pub position: u32,
    /// For each slot, where member 0's warp 0 would write its line in the first half of the mailbox of
    /// the slot's member. For a member's first slot, that is where its mailboxes start.
    pub line_out: [u64; SLOTS as usize],
    /// This member's mailboxes, one for each warp.
    pub mailboxes: u64,
    /// Each warp's [`PHASE_WORDS`].
    pub phases: u64,
    /// The [`Counters`].
    pub counters: u64,
    /// The call's token, or 0.
    pub token: u64,
    /// A hash of `header`, with bit 0 of each word clear.
    pub header_hash: [u32; 2],
    /// This member's index.
    pub index: u32,
    /// A bit for each slot of the other members. If 0, nothing else of the link is used.
    pub remote_slots: u16,
    /// A bit for the first mailbox slot of each of them.
    pub remote_mailbox_slots: u16,
    /// How many polls of a step read lines whose line headers are not there yet: less latency but more
    /// traffic.
    pub eager_polls: u32,
    /// Whether an earlier kernel of this call has added it to [`Counters::calls`].
    pub is_counted: u16,
    /// Whether L2 is asked to keep the lines that are read, and the phase bits.
    pub stays_in_cache: u16,
}

/// The pieces of a tensor. Byte `b` of the piece at `position` is at
/// `address + position * piece_stride + (first + b) / run * run_stride + (first + b) % run`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Region {
    pub address: u64,
    pub piece_stride: u64,
    pub first: u64,
    /// 0 if a piece is contiguous.
    pub run: u64,
    pub run_stride: u64,
    /// 2^64 / `run`, rounded up. Only the kernels for aligned tensors read it.
    pub run_inverse: u64,
}

/// A collective without a norm.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct PiecesParams {
    /// The channel.
    pub route: Route,
    /// The input.
    pub input: Region,
    /// The output.
    pub output: Region,
    /// The length of a piece.
    pub bytes: u64,
    /// The slots of the members that send.
    pub senders: u32,
    /// The slots of the members that receive. The others' output is zeros.
    pub receivers: u32,
    /// The slots that are written to the output.
    pub stored_slots: u32,
    /// The tensors' type, unless they only move.
    pub element: Element,
    /// What happens between receiving and storing.
    pub combine: Combine,
}

/// A copy of as many pieces as the grid is high.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CopyParams {
    /// The source.
    pub input: Region,
    /// The destination.
    pub output: Region,
    /// The length of a piece.
    pub bytes: u64,
}

/// A copy that computes with floats on the way.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct MapParams {
    /// Its `bytes` are those of the floats.
    pub regions: CopyParams,
    /// The floats' type.
    pub element: Element,
    /// The reduction that keys are made for.
    pub combine: Combine,
}

/// A row of values that the norm multiplies or adds: its weight, its shift or its gate.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct NormParameter {
    /// 0 if it is absent.
    pub address: u64,
    /// Whether it is fp32 beside 16-bit data.
    pub is_wide: u32,
    /// Whether it has a row for each [`NormParams::batch_rows`] rows of the data.
    pub is_per_batch: u32,
}

/// The fused sum, residual and norm. Tensors are named as in the plugin, and 0 if absent.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NormParams {
    pub route: Route,
    pub input: u64,
    pub residual: u64,
    pub weight: NormParameter,
    pub bias: u64,
    pub output: u64,
    pub new_residual: u64,
    pub row_bytes: u64,
    /// The lines in a row, the last of which may be short.
    pub row_lines: u32,
    /// Whether the blocks along x are a cluster. If not, and they are several, they use [`Route::boards`].
    pub is_cluster: u32,
    pub quant: QuantKind,
    /// One over the elements in a row.
    pub inverse_hidden: f32,
    pub epsilon: f32,
    pub weight_offset: f32,
    /// The eager polls after which the kernel for decoding leaves its usual path. 0 if there is a wide or
    /// per-batch parameter, a gate, NVFP4 or a board.
    pub quick_polls: u32,
    /// Whether the row's mean is taken away. Only a modulated kernel reads this, the shift and the gate.
    pub is_centred: u32,
    /// The elements in a row's last line, and one over that.
    pub last_line_elements: f32,
    pub inverse_last_line: f32,
    pub scale: u64,
    pub shift: NormParameter,
    pub gate: NormParameter,
    /// At least 1.
    pub batch_rows: u64,
    /// Whether any parameter [`NormParameter::is_per_batch`].
    pub has_batch: u32,
    /// The lines that a warp takes in one pass.
    pub tile_lines: u32,
    pub rows: u64,
    /// The rows in a pass, unless fewer are left.
    pub pass_rows: u32,
    /// 2^16 / `row_lines`, rounded up.
    pub row_lines_inverse: u32,
    /// By `blockIdx.y`, modulo the members: how many members further round two-shot's shares go.
    pub rotations: [u32; SLOTS as usize],
    pub block_scales: u64,
    pub padding: u64,
}

/// Where the members' records start, by member index, after the [`GuardState`].
pub const GUARD_RECORDS_AT: u32 = 32;
/// The room that each record has.
pub const GUARD_RECORD_BYTES: u32 = 16;
/// The most outputs of a call, beside its token.
pub const MOST_OUTPUTS: u32 = 3;

/// The words of a channel on NCCL in its own GPU's memory.
#[repr(C)]
pub struct GuardState {
    /// The calls begun so far.
    pub calls: u64,
    /// When a kernel last found the channel healthy in [`GuardStatus`], by the GPU's clock.
    pub healthy_at: u64,
    /// Not 0 from a call's first kernel to its last.
    pub is_in_use: u32,
    /// Not 0 once a kernel or the host has ended the channel.
    pub has_failed: u32,
}

/// Its words in mapped host memory. After a failure they go on showing the call that failed.
#[repr(C)]
pub struct GuardStatus {
    /// The header of the last call that was begun.
    pub header: [u32; HEADER_WORDS as usize],
    /// That call's number, from 1.
    pub call: u64,
    /// The low half of the number of the last call that ended well.
    pub last_ended: u32,
    /// From a kernel: 0 or a `FAULT_*`.
    pub fault: u32,
    /// From the host: [`HEALTHY`], [`FAILED`] or [`REVOKED`].
    pub health: u32,
}

/// One output, and the word that fills it after a failure.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Output {
    pub address: u64,
    pub bytes: u64,
    pub poison: u32,
}

/// The kernels before and after a call on NCCL.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct GuardParams {
    /// The [`GuardStatus`].
    pub status: u64,
    /// The [`GuardState`], and after it the records.
    pub state: u64,
    /// The call's token, or 0.
    pub token: u64,
    /// Those that the call lacks are empty.
    pub outputs: [Output; MOST_OUTPUTS as usize],
    /// What the call is. Only the host reads it.
    pub header: [u32; HEADER_WORDS as usize],
    /// A hash of `header`.
    pub hash: [u32; 2],
    /// The group's size.
    pub members: u32,
    /// This member's index.
    pub index: u32,
}

/// Fills a call's outputs if its channel has failed.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct PoisonParams {
    /// The channel's [`Counters::health`].
    pub health: u64,
    /// Those that the call lacks are empty.
    pub outputs: [Output; MOST_OUTPUTS as usize],
}

/// Turns NVFP4 into bf16, with its block scales and without its global scale.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct DequantizeParams {
    /// A multiple of 4.
    pub input: u64,
    pub block_scales: u64,
    /// A multiple of 16.
    pub output: u64,
    /// How many there are, in whole blocks.
    pub values: u64,
}

/// The rows of a tile of swizzled block scales.
pub const SWIZZLE_ROWS: u32 = 128;
/// Its columns.
pub const SWIZZLE_COLUMNS: u32 = 4;

/// Copies a matrix of block scales into the tiles that cuBLASLt reads.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct SwizzleParams {
    pub input: u64,
    pub output: u64,
    pub rows: u32,
    pub columns: u32,
}

/// A scale in fp32 for each row, or for each column.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Scales {
    /// 0 if they are all 1.
    pub address: u64,
    /// The bytes from one to the next, which are 0 if one serves all.
    pub stride: u32,
}

/// Scales a dense fp32 matrix of fewer than 2^32 values, and rounds it into part of a wider one.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct ScaleParams {
    pub input: u64,
    pub output: u64,
    pub output_row_bytes: u64,
    pub row_scales: Scales,
    pub column_scales: Scales,
    pub rows: u32,
    pub columns: u32,
    /// The output's type.
    pub element: Element,
}
