//! Picks a call's algorithm and grid. It uses only what all members agree on, so they plan alike.

use std::fmt;

use mdtrt_kernels::{BLOCK_WARPS, CLUSTER_BLOCKS, LINE_BYTES, PASS_LINES, SLOTS};

use super::cuda::Grid;
use crate::{CallLayout, Collective, Settings};

/// A warp for each of a multiprocessor's schedulers: small blocks spread a call over more of them.
const SMALL_BLOCK_WARPS: u32 = 4;

/// What a PCIe link carries in the time of one read's round trip.
const ROUND_TRIP_BYTES: u32 = 32 << 10;

/// The way that lines take between members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fabric {
    /// Also within one GPU.
    NvLink,
    /// Into the receiver's GPU.
    Pcie,
    /// Over PCIe into host memory, and over PCIe out of it.
    Host,
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NvLink => "on peer with the plan for NVLink",
            Self::Pcie => "on peer with the plan for PCIe",
            Self::Host => "on shm",
        })
    }
}

impl Fabric {
    /// The name that users see.
    pub fn transport(self) -> &'static str {
        if self == Self::Host { "shm" } else { "peer" }
    }

    /// The most warps that the ranks on one GPU use together.
    pub fn most_warps(self, settings: &Settings) -> u32 {
        match self {
            Self::NvLink => u32::MAX,
            // Writes from more of them jam a host bridge.
            Self::Pcie => settings.pcie_warps.unwrap_or(128),
            // Enough to fill a Gen 5 link with reads too. More only add polls.
            Self::Host => settings.pcie_warps.unwrap_or(192),
        }
    }

    /// What a GPU can send in the time that one more hop takes. docs/performance.md derives it.
    fn bytes_per_hop(self) -> u64 {
        let (microseconds, bytes_per_microsecond) = match self {
            Self::NvLink => (2, 360_000),
            Self::Pcie | Self::Host => (3, 25_000),
        };
        microseconds * bytes_per_microsecond
    }
}

/// The facts of a channel that plans depend on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Planner {
    pub members: u32,
    /// The most warps in a grid.
    pub warps: u32,
    pub has_clusters: bool,
    pub fabric: Fabric,
    pub oneshot_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub two_shot: bool,
    /// The lines for each member in a step.
    pub lines_per_rank: u32,
    /// The lines that a warp takes at a time.
    pub tile_lines: u32,
    pub grid: Grid,
    /// The tiles that the busiest warp takes in turn.
    pub rounds: u64,
}

impl Plan {
    /// [`NormParams::rotations`](mdtrt_kernels::NormParams::rotations). A row's short last tile has shares
    /// for only some members, so each row carries on round the group where the one before ended.
    pub fn rotations(&self, row_bytes: u64) -> [u32; SLOTS as usize] {
        let mut rotations = [0; SLOTS as usize];
        let rest = (row_bytes % u64::from(self.tile_lines * LINE_BYTES)) as u32;
        if self.two_shot && rest > 0 {
            let (members, shares) = (
                self.tile_lines / self.lines_per_rank,
                rest.div_ceil(self.lines_per_rank * LINE_BYTES),
            );
            for row in 1..members as usize {
                let next = (rotations[row - 1] + shares) % members;
                // Each rotation once, since the last share may be smaller than the others.
                rotations[row] = next + u32::from(rotations[..row].contains(&next));
            }
        }
        rotations
    }
}

impl Planner {
    /// The most lines for each member in a step.
    pub fn max_lines_per_rank(&self) -> u32 {
        SLOTS / self.members.next_power_of_two().max(2)
    }

    /// Whether each member sends to those after it first, so that not all start on one GPU.
    pub fn rotates(&self) -> bool {
        self.fabric == Fabric::Pcie && self.members > 2
    }

    /// [`Route::writes_once`](mdtrt_kernels::Route::writes_once). A GPU's memory is never read by
    /// another.
    pub fn writes_once(&self, collective: Collective) -> bool {
        let all_get_the_same = !collective.splits_input() && collective.sole_receiver().is_none();
        self.fabric == Fabric::Host && self.members > 2 && all_get_the_same
    }

    /// [`Route::eager_polls`](mdtrt_kernels::Route::eager_polls).
    pub fn eager_polls(&self, plan: &Plan) -> u32 {
        let warps = plan.grid.blocks * plan.grid.height * plan.grid.block_warps;
        let step_bytes = warps * plan.lines_per_rank * (self.members - 1) * LINE_BYTES;
        match self.fabric {
            _ if plan.rounds > 1 => 0,
            Fabric::NvLink | Fabric::Pcie => u32::MAX,
            // There a poll crosses the link. Reading in vain must cost less than the round trip that
            // it may save, and must not go on while a member is late.
            Fabric::Host if step_bytes <= ROUND_TRIP_BYTES => 16,
            Fabric::Host => 0,
        }
    }

    pub fn plan(&self, layout: &CallLayout) -> Plan {
        let (desc, bytes) = (&layout.desc, layout.piece_bytes() as u64);
        match desc.collective {
            _ if desc.fusion.norm.is_some() && bytes > 0 => {
                self.norm(layout.outer as u64, layout.run_bytes() as u64)
            }
            Collective::AllReduce(_) => self.all_reduce(bytes),
            _ => self.pieces(bytes),
        }
    }

    /// For one push of pieces of this length.
    pub fn pieces(&self, bytes: u64) -> Plan {
        self.shallowest(|lines_per_rank| self.flat(false, lines_per_rank, bytes))
    }

    fn all_reduce(&self, bytes: u64) -> Plan {
        self.best(bytes, |two_shot, lines_per_rank| self.flat(two_shot, lines_per_rank, bytes))
    }

    fn norm(&self, rows: u64, row_bytes: u64) -> Plan {
        self.best(rows * row_bytes, |two_shot, lines_per_rank| {
            self.by_rows(two_shot, lines_per_rank, rows, row_bytes)
        })
    }

    fn best(&self, bytes: u64, plan: impl Fn(bool, u32) -> Plan) -> Plan {
        let plan = |two_shot| self.shallowest(|lines_per_rank| plan(two_shot, lines_per_rank));
        if self.members == 1 || bytes == 0 {
            return plan(false);
        }
        if let Some(limit) = self.oneshot_bytes {
            return plan(bytes > limit);
        }
        // One-shot saves a hop, but sends (N - 1) * (1 - 2 / N) times the tensor more.
        let members = u64::from(self.members);
        let extra = bytes.saturating_mul((members - 1) * (members - 2)) / members;
        let one_shot = (extra <= self.fabric.bytes_per_hop()).then(|| plan(false));
        // In several rounds it saves no hop.
        one_shot.filter(|plan| plan.rounds == 1).unwrap_or_else(|| plan(true))
    }

    /// Shallow steps spread a small call over more warps. Deep ones save rounds.
    fn shallowest(&self, plan: impl Fn(u32) -> Plan) -> Plan {
        let mut lines_per_rank = 1;
        loop {
            let plan = plan(lines_per_rank);
            if plan.rounds == 1 || lines_per_rank == self.max_lines_per_rank() {
                return plan;
            }
            lines_per_rank *= 2;
        }
    }

    fn tile_lines(&self, two_shot: bool, lines_per_rank: u32) -> u32 {
        if two_shot { lines_per_rank * self.members } else { lines_per_rank }
    }

    fn flat(&self, two_shot: bool, lines_per_rank: u32, bytes: u64) -> Plan {
        let tile_lines = self.tile_lines(two_shot, lines_per_rank);
        let tiles = bytes.div_ceil((tile_lines * LINE_BYTES).into()).max(1);
        let block_warps = at_most(tiles, SMALL_BLOCK_WARPS.min(self.warps));
        let blocks = at_most(tiles.div_ceil(block_warps.into()), self.warps / block_warps);
        let grid = Grid { blocks, height: 1, block_warps, cluster_blocks: 1 };
        let rounds = tiles.div_ceil((blocks * block_warps).into());
        Plan { two_shot, lines_per_rank, tile_lines, grid, rounds }
    }

    fn by_rows(&self, two_shot: bool, lines_per_rank: u32, rows: u64, row_bytes: u64) -> Plan {
        let tile_lines = self.tile_lines(two_shot, lines_per_rank);
        let tiles = row_bytes.div_ceil((tile_lines * LINE_BYTES).into());
        let most_warps = self.warps.min(PASS_LINES / tile_lines);
        let (mut cluster_blocks, mut block_warps) =
            (1, at_most(tiles, most_warps.min(BLOCK_WARPS)));
        if self.has_clusters && tiles > BLOCK_WARPS.into() {
            let wanted = at_most(tiles, most_warps);
            cluster_blocks =
                wanted.div_ceil(SMALL_BLOCK_WARPS).next_power_of_two().min(CLUSTER_BLOCKS);
            block_warps =
                wanted.div_ceil(cluster_blocks).min(BLOCK_WARPS).min(most_warps / cluster_blocks);
        }
        let row_warps = cluster_blocks * block_warps;
        // Odd blocks leave gaps on a multiprocessor that nothing else can use.
        let room = cluster_blocks * block_warps.next_power_of_two();
        let rows_at_once = at_most(rows, (self.warps / room).max(1));
        let grid =
            Grid { blocks: cluster_blocks, height: rows_at_once, block_warps, cluster_blocks };
        let rounds = rows.div_ceil(rows_at_once.into()) * tiles.div_ceil(row_warps.into());
        Plan { two_shot, lines_per_rank, tile_lines, grid, rounds }
    }
}

fn at_most(count: u64, limit: u32) -> u32 {
    count.min(limit.into()) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: Planner = Planner {
        members: 8,
        warps: 132 * 8,
        has_clusters: true,
        fabric: Fabric::NvLink,
        oneshot_bytes: None,
    };

    fn planners() -> impl Iterator<Item = Planner> {
        let groups =
            (1..=8).flat_map(|members| [1, 5, 24, 33, 132, 1056].map(|warps| (members, warps)));
        groups.flat_map(|(members, warps)| {
            [(true, None), (false, None), (true, Some(0)), (true, Some(u64::MAX))].map(
                |(has_clusters, oneshot_bytes)| Planner {
                    members,
                    warps,
                    has_clusters,
                    oneshot_bytes,
                    ..H100
                },
            )
        })
    }

    #[test]
    fn every_plan_fits_the_mailboxes_and_the_kernels_limits() {
        for planner in planners() {
            for rows in [1, 3, 100, 1 << 20] {
                for row_bytes in [1, 513, 1152, 16384, 20480, 65537, 1 << 22] {
                    let norm = planner.norm(rows, row_bytes);
                    let Grid { blocks, height, block_warps, cluster_blocks } = norm.grid;
                    assert!(blocks == cluster_blocks && u64::from(height) <= rows, "{norm:?}");
                    assert!(blocks * block_warps * norm.tile_lines <= PASS_LINES, "{norm:?}");

                    let bytes = rows * row_bytes;
                    let flat =
                        [planner.all_reduce(bytes), planner.pieces(bytes), planner.pieces(0)];
                    for plan in flat.into_iter().chain([norm]) {
                        let Grid { blocks, height, block_warps, cluster_blocks } = plan.grid;
                        let most_blocks = if planner.has_clusters { CLUSTER_BLOCKS } else { 1 };
                        let fits = (1..=planner.warps).contains(&(blocks * height * block_warps))
                            && block_warps <= BLOCK_WARPS
                            && cluster_blocks <= most_blocks
                            && plan.lines_per_rank * planner.members <= SLOTS;
                        assert!(fits, "{planner:?} made {plan:?}");
                    }
                }
            }
        }
    }

    #[test]
    fn every_member_has_a_share_at_the_end_of_a_row() {
        for (members, lines) in (2..=SLOTS).flat_map(|it| (1..=64).map(move |lines| (it, lines))) {
            let planner = Planner { members, oneshot_bytes: Some(0), ..H100 };
            let row_bytes = u64::from(lines * LINE_BYTES - 16);
            for rows in [1, 1 << 20] {
                let rotations =
                    &mut planner.norm(rows, row_bytes).rotations(row_bytes)[..members as usize];
                rotations.sort();
                assert_eq!(rotations, Vec::from_iter(0..members), "{lines} lines");
            }
        }
        assert_eq!(H100.norm(100, 2 * 5120).rotations(2 * 5120), [0, 4, 1, 5, 2, 6, 3, 7]);
    }

    #[test]
    fn only_what_all_get_alike_is_written_once_and_only_in_host_memory() {
        let once = |planner: Planner| {
            let all = Collective::all(crate::ReduceOp::Sum, 0).into_iter();
            Vec::from_iter(all.filter(|&it| planner.writes_once(it)).map(Collective::name))
        };
        let expected = ["AllReduce", "AllGather", "Broadcast"];
        assert_eq!(once(Planner { fabric: Fabric::Host, ..H100 }), expected);
        assert!(once(H100).is_empty() && once(Planner { fabric: Fabric::Pcie, ..H100 }).is_empty());
    }

    fn largest_one_shot(planner: Planner) -> u64 {
        let sizes = (1..=4096).map(|kib| kib << 10);
        sizes.take_while(|&bytes| !planner.all_reduce(bytes).two_shot).last().unwrap() >> 10
    }

    #[test]
    fn the_switch_to_two_shot_is_where_the_docs_say() {
        let kib = |fabric: Fabric| {
            let warps = H100.warps.min(fabric.most_warps(&Settings::default()));
            [2, 4, 8].map(|members| largest_one_shot(Planner { members, warps, fabric, ..H100 }))
        };
        assert_eq!(kib(Fabric::NvLink), [2112, 468, 133]);
        assert_eq!(kib(Fabric::Pcie), [256, 48, 13]);
        assert_eq!(kib(Fabric::Host), [384, 48, 13]);
        assert_eq!(largest_one_shot(Planner { oneshot_bytes: Some(5 << 10), ..H100 }), 5);
    }
}
