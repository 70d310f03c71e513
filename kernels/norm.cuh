// The fused all-reduce, bias, gate, residual, RMSNorm or LayerNorm, and quantisation.
//
// A row that fits in the registers of the blocks along x is read once. A wider one takes several
// passes, and is read back from the new residual for the norm.
#pragma once

#include "link.cuh"
#include "norm_steps.cuh"
#include "reduce.cuh"
#include "row_stats.cuh"
#include "row_tile.cuh"

namespace mdtrt {

// Most calls are a plain RMSNorm, so only a *modulated* kernel has the instructions for the rest.
template <class T, class Algorithm, bool kIsAligned, bool kIsModulated>
MDTRT_INLINE void run_norm(const NormParams& p) {
  using GroupShape = typename Algorithm::GroupShape;
  constexpr uint32_t kLines = Algorithm::kTileLines;
  using Tile = RowTile<kLines, kIsAligned>;
  using Stats = StatsOf<T, Tile, kIsModulated>;

  const uint32_t tile_lines = GroupShape::kIsFixed ? kLines : p.tile_lines;
  const uint32_t pass_lines = gridDim.x * block_warps() * tile_lines;
  const bool one_pass = GroupShape::kIsFixed || pass_lines >= p.row_lines;
  const uint32_t stride = gridDim.y * p.pass_rows;
  const auto rows_from = [&](uint64_t row) {
    return row < p.rows ? uint32_t(min(p.rows - row, uint64_t{p.pass_rows})) : 0;
  };
  // Where tiles end early or hold short lines, the members take turns to get less.
  const uint32_t rotation =
      Algorithm::kIsOneShot ? 0 : p.rotations[blockIdx.y % GroupShape::members(p.route)];

  Link<GroupShape> link(p.route);
  ReduceScratch<typename Stats::Entry, false> scratch(p, pass_lines);
  scratch.set_up();
  NormSteps<T, Tile, kLines, kIsModulated> steps(p);
  Tile tile(p, tile_lines, rotation * GroupShape::lines_per_rank(p.route));
  uint64_t row = blockIdx.y * p.pass_rows;
  const auto enter = [&](uint32_t first_line) {
    if (!one_pass || rows_from(row) != tile.rows()) tile.lay_out(rows_from(row), first_line);
    tile.template move_to<kIsModulated>(row);
  };
  tile.lay_out(rows_from(row), 0);
  link.prefetch_phases();
  tile.template move_to<false>(row);
  tile.prefetch_pass(p.input, 0, tile.rows());
  prefetch(tile.template address_in<true>(p.weight, 0));
  scratch.meet();

  // The wait is within the loop, so that all that the compiler takes out of the loop comes before
  // it.
  uint32_t is_first = pinned(1u);
  do {
    Slots values, weights, shifts;
    Stats stats;
    uint32_t first_line = 0;
    do {
      enter(first_line);
      // Left undefined, it would hold its registers throughout the kernel.
      Slots residual = {};
      if (is_first) {
        wait_for_previous_kernel();
        link.open();
        link.announce();
        steps.load_scale();
      }
      is_first = pinned(0u);
      steps.load_lines(tile, p.input, values);
      tile.prefetch_pass(p.residual, 0, tile.rows());
      const auto sum = [&] { sum_members<T, GroupShape>(values, p.route); };
      Algorithm::all_reduce(link, values, tile.lane_slots(), sum, [&] {
        steps.load_lines(tile, p.residual, residual);
        tile.prefetch_pass(p.input, stride * p.row_bytes, rows_from(row + stride));
      });
      tile.free_predicates();
      if (p.bias) {
        Slots biases;
        steps.load_biases(tile, biases);
        steps.add_biases(values, biases);
      }
      steps.apply_gate(tile, values);
      steps.add_residual(tile, values, residual);
      tile.free_predicates();
      // Here, so that the loads overlap the sum across warps.
      steps.load_weights(tile, weights);
      const auto share = [&](auto own) {
        return scratch.template share<Algorithm::kIsOneShot>(own, tile, [] {});
      };
      stats.add(p, share, values, tile, [&] { steps.load_shifts(tile, shifts); });
    } while (!one_pass && (first_line += pass_lines) < p.row_lines);

    const RowStats taken = stats.take(p);
    first_line = 0;
    do {
      if (!one_pass) {
        enter(first_line);
        steps.load_lines(tile, p.new_residual, values);
        steps.load_weights(tile, weights);
        steps.load_shifts(tile, shifts);
      }
      tile.free_predicates();
      steps.finish(tile, values, weights, shifts, taken);
    } while (!one_pass && (first_line += pass_lines) < p.row_lines);
  } while ((row += stride) < p.rows);
  link.close(scratch.fault());
}

}  // namespace mdtrt
