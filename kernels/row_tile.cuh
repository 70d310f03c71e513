// Which lines of which rows a warp of the norm holds.
//
// The blocks along x take a *pass* at a time: a few whole rows, or a part of one that is too wide
// for their registers. Lines never straddle rows, so a row's last line may be short. The warps
// divide a pass's lines into tiles, wherever its rows end.
#pragma once

#include "tensor.cuh"

namespace mdtrt {

// What both kinds of tile know of the pass. Each LANES / kLines lanes look after one slot, which is
// their *own*: they post its line's sums, and get those of its row.
template <uint32_t kLines, bool kIsAligned>
class TileInPass {
 public:
  static constexpr bool kAligned = kIsAligned;
  static constexpr uint32_t kLanesEach = LANES / kLines;

  MDTRT_INLINE TileInPass(const NormParams& p, uint32_t tile_lines)
      : p_(&p),
        tile_lines_(tile_lines),
        tile_start_((blockIdx.x * block_warps() + warp_in_block()) * tile_lines) {}

  MDTRT_INLINE uint32_t lane() const { return lane_; }
  // The slots in use.
  MDTRT_INLINE uint32_t slots() const { return tile_lines_; }
  MDTRT_INLINE bool has_own_slot() const { return own_slot() < tile_lines_; }
  // The own slot's line among those of the pass.
  MDTRT_INLINE uint32_t own_entry() const { return own_entry_; }
  // Where the pass starts in its row.
  MDTRT_INLINE uint32_t first_line() const { return first_line_; }

 protected:
  MDTRT_INLINE uint32_t own_slot() const { return lane_ / kLanesEach; }

  const NormParams* p_;
  uint32_t lane_ = pinned(lane_id());
  uint32_t tile_lines_, tile_start_, own_entry_, first_line_ = 0;
};

// One lane's part of a tile of row `blockIdx.y`, with its lines in order. The row takes one pass,
// and the tensor is shorter than 4 GiB.
template <uint32_t kLines>
class PlainTile : public TileInPass<kLines, true> {
 public:
  static constexpr bool kIsPlain = true;

  MDTRT_INLINE explicit PlainTile(const NormParams& p) : TileInPass<kLines, true>(p, kLines) {
    this->own_entry_ = this->tile_start_ + this->own_slot();
    const uint32_t first = this->tile_start_ * LINE_BYTES + this->lane_ * VECTOR_BYTES;
    left_ = pinned(uint32_t(p.row_bytes) - first);
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      columns_[i] = pinned(left(i) > 0 ? first + i * LINE_BYTES : 0);
      offsets_[i] = pinned(blockIdx.y * uint32_t(p.row_bytes) + columns_[i]);
    }
  }

  // A bit for each slot in which this lane has bytes.
  MDTRT_INLINE uint32_t lane_slots() const {
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) bits |= uint32_t{left(i) > 0} << i;
    return bits;
  }

  // How many bytes follow the start of this lane's vector in `slot`.
  MDTRT_INLINE int32_t left(uint32_t slot) const { return left_ - int32_t(slot * LINE_BYTES); }

  // Where that vector lies in a tensor whose elements are kShrink times as short as the data's.
  template <uint32_t kShrink = 1>
  MDTRT_INLINE uint64_t address(uint64_t tensor, uint32_t slot) const {
    return tensor + offsets_[slot] / kShrink;
  }

  // Where its values lie in a parameter, whose elements are kGrowth times as long as the data's.
  // The quick answer is right only if the tile is not `mixed`.
  template <bool kIsQuick, uint32_t kGrowth = 1>
  MDTRT_INLINE uint64_t address_in(const NormParameter& parameter, uint32_t slot) const {
    const uint32_t row =
        kIsQuick || !parameter.is_per_batch ? 0 : blockIdx.y / uint32_t(this->p_->batch_rows);
    return parameter.address + (row * uint32_t(this->p_->row_bytes) + columns_[slot]) * kGrowth;
  }

  MDTRT_INLINE bool is_mixed() const { return this->p_->has_batch; }

  // Reads from such an address. A lane with no bytes reads the start of the row, which saves a
  // predicate.
  MDTRT_INLINE Vector read(uint64_t address, uint32_t, bool again) const {
    return load_vector<true>(address, VECTOR_BYTES, again);
  }

  MDTRT_INLINE void free_predicates() {}

  // What the lanes of `slot` hold about their row.
  MDTRT_INLINE float of_slot(uint32_t, float own) const { return own; }
  // Where the own slot's row starts among the lines of the pass, and how many it has there.
  MDTRT_INLINE uint32_t own_first_entry() const { return 0; }
  MDTRT_INLINE uint32_t lines_of_row() const { return this->p_->row_lines; }
  // It may say no of any row's last line.
  MDTRT_INLINE bool is_own_line_full() const { return this->own_entry_ + 1 < lines_of_row(); }

 private:
  // Where the lane's vectors lie in the row and in the tensor, and the bytes from the first to the
  // row's end.
  uint32_t columns_[kLines], offsets_[kLines];
  int32_t left_;
};

// The same for any tile, in up to kLines slots.
template <uint32_t kLines, bool kIsAligned>
class RowTile : public TileInPass<kLines, kIsAligned> {
 public:
  static constexpr bool kIsPlain = false;

  // Slot i holds line (i + `shift`) % `tile_lines` of the tile.
  MDTRT_INLINE RowTile(const NormParams& p, uint32_t tile_lines, uint32_t shift)
      : TileInPass<kLines, kIsAligned>(p, tile_lines) {
    const uint32_t turned = this->own_slot() + shift;
    this->own_entry_ = this->tile_start_ + turned - (turned >= tile_lines) * tile_lines;
  }

  // Finds each slot's place in a pass over `rows` rows, from `first_line` of each.
  MDTRT_INLINE void lay_out(uint32_t rows, uint32_t first_line) {
    const NormParams& p = *this->p_;
    this->first_line_ = first_line, rows_ = rows;
    own_row_ = this->own_entry_ * p.row_lines_inverse >> 16;
    const bool exists = this->has_own_slot() && own_row_ < rows;
    if (!exists) own_row_ = 0;
    const uint32_t line = this->own_entry_ - own_row_ * p.row_lines, column = line * LINE_BYTES;
    own_line_bytes_ = exists ? line_bytes(line) : 0;
    const uint32_t own_place =
        (own_row_ * uint32_t(p.row_bytes) + column) / kUnit << 16 | column / kUnit;
    const uint32_t at = this->lane_ * VECTOR_BYTES;
    lane_slots_ = 0;
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      const uint32_t place = of_slot(i, own_place) + at / kUnit * 0x10001;
      const bool has_bytes = at < of_slot(i, own_line_bytes_);
      places_[i] = pinned(has_bytes ? place : 0);
      lane_slots_ |= uint32_t{has_bytes} << i;
    }
    lane_slots_ = pinned(lane_slots_);
  }

  // Moves to the pass that starts at `row`.
  template <bool kMayHaveBatch>
  MDTRT_INLINE void move_to(uint64_t row) {
    const NormParams& p = *this->p_;
    start_ = row * p.row_bytes + pass_at();
    if (!kMayHaveBatch || __builtin_expect(!p.has_batch, 1)) return;
    const bool is_small = (row | p.batch_rows) >> 32 == 0;
    const uint64_t entry = is_small ? uint32_t(row) / uint32_t(p.batch_rows) : row / p.batch_rows;
    batch_at_ = entry * p.row_bytes, own_batch_at_ = 0;
    // A pass has few rows, and an entry mostly many.
    for (uint64_t end = (entry + 1) * p.batch_rows; end <= row + own_row_; end += p.batch_rows)
      own_batch_at_ += p.row_bytes;
    is_mixed_ = ballot(own_batch_at_);
  }

  MDTRT_INLINE uint32_t rows() const { return rows_; }
  MDTRT_INLINE uint32_t lane_slots() const { return lane_slots_; }

  // Between stretches of work. ptxas would keep a predicate for each slot from one to the next, and
  // leave none for the work itself. It cannot see that this shuffle changes nothing.
  MDTRT_INLINE void free_predicates() {
    lane_slots_ = __shfl_sync(kAllLanes, lane_slots_, this->lane_);
  }

  MDTRT_INLINE int32_t left(uint32_t slot) const {
    if (kIsAligned) return has(lane_slots_, slot) ? VECTOR_BYTES : 0;
    const uint64_t rest = this->p_->row_bytes - pass_at() - (places_[slot] & 0xffff);
    return has(lane_slots_, slot) * min(rest, uint64_t{VECTOR_BYTES});
  }

  template <uint32_t kShrink = 1>
  MDTRT_INLINE uint64_t address(uint64_t tensor, uint32_t slot) const {
    const uint32_t at = places_[slot] >> 16;
    if constexpr (kIsAligned) return indexed<kUnit / kShrink>(tensor + start_ / kShrink, at);
    return tensor + start_ / kShrink + at / kShrink;
  }

  // All lanes call this together.
  template <bool kIsQuick, uint32_t kGrowth = 1>
  MDTRT_INLINE uint64_t address_in(const NormParameter& parameter, uint32_t slot) const {
    uint64_t start = start_in(parameter);
    if (!kIsQuick) start += of_slot(slot, parameter.is_per_batch * own_batch_at_);
    return indexed<kUnit * kGrowth>(parameter.address + start * kGrowth, places_[slot] & 0xffff);
  }

  // The quick answer, or `otherwise` in every lane if the parameter is absent.
  MDTRT_INLINE uint64_t address_in_or(const NormParameter& parameter, uint32_t slot,
                                      uint64_t otherwise) const {
    const uint64_t start = parameter.address + start_in(parameter);
    const uint32_t unit = parameter.address ? kUnit : 0;
    return (parameter.address ? start : otherwise) + uint64_t{places_[slot] & 0xffff} * unit;
  }

  // Whether its rows belong to several entries of the batch.
  MDTRT_INLINE bool is_mixed() const { return is_mixed_; }

  // A lane with no bytes reads the start of the pass. A predicate for each slot would be one more
  // than there are, and ptxas would then wait for some loads before it starts the others.
  MDTRT_INLINE Vector read(uint64_t address, uint32_t slot, bool again) const {
    return load_vector<kIsAligned>(address, kIsAligned ? VECTOR_BYTES : left(slot), again);
  }

  // Asks L2 for a part of a pass over `rows` rows, which starts `ahead` bytes after this one.
  MDTRT_INLINE void prefetch_pass(uint64_t tensor, uint64_t ahead, uint32_t rows) const {
    const uint32_t at = this->tile_start_ * LINE_BYTES + this->lane_ * kCacheLineBytes;
    const bool is_in_tile = this->lane_ * kCacheLineBytes < this->tile_lines_ * LINE_BYTES;
    prefetch(tensor + start_ + ahead + at,
             is_in_tile && pass_at() + at < rows * this->p_->row_bytes);
  }

  template <class Value>
  MDTRT_INLINE Value of_slot(uint32_t slot, Value own) const {
    return __shfl_sync(kAllLanes, own, slot * this->kLanesEach);
  }

  MDTRT_INLINE uint32_t own_first_entry() const { return own_row_ * this->p_->row_lines; }
  MDTRT_INLINE uint32_t lines_of_row() const {
    return min(this->p_->row_lines - this->first_line_,
               gridDim.x * block_warps() * this->tile_lines_);
  }
  MDTRT_INLINE bool is_own_line_full() const { return own_line_bytes_ == LINE_BYTES; }

 private:
  // A *place* has 16 bits for where a lane's vector lies in the pass, above 16 for where in its
  // row's part.
  static constexpr uint32_t kUnit = kIsAligned ? VECTOR_BYTES : 1;
  static_assert(PASS_LINES * LINE_BYTES <= 1 << 16);

  MDTRT_INLINE uint64_t pass_at() const { return uint64_t{this->first_line_} * LINE_BYTES; }

  // Where the first row's part of the pass starts in a parameter.
  MDTRT_INLINE uint64_t start_in(const NormParameter& parameter) const {
    return pass_at() + (parameter.is_per_batch ? batch_at_ : 0);
  }

  // The length of a row's line, counted from the start of the pass.
  MDTRT_INLINE uint32_t line_bytes(uint32_t line) const {
    const NormParams& p = *this->p_;
    const uint32_t last = (uint32_t(p.row_bytes) - 1) % LINE_BYTES + 1;
    line += this->first_line_;
    return (line + 1 < p.row_lines) * LINE_BYTES + (line + 1 == p.row_lines) * last;
  }

  uint32_t places_[kLines], lane_slots_, rows_;
  uint32_t own_row_, own_line_bytes_;
  // Where the pass starts in a tensor.
  uint64_t start_;
  // Where the first row's entry of the batch starts in a parameter, and the own row's from there.
  uint64_t batch_at_ = 0;
  uint32_t own_batch_at_ = 0, is_mixed_ = 0;
};

}  // namespace mdtrt
