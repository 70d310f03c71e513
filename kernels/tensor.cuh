// Reads and writes the caller's tensors, whatever their alignment and length.
#pragma once

#include "floats.cuh"

namespace mdtrt {

constexpr uint32_t kCacheLineBytes = 128;

// Steps through the bytes of a region, jumping the gap at the end of each run.
struct Cursor {
  uint64_t address;
  uint64_t left_in_run = ~0ull;
  uint64_t run = 0;
  uint64_t gap = 0;

  MDTRT_INLINE bool at_whole_vector() const {
    return address % VECTOR_BYTES == 0 && left_in_run >= VECTOR_BYTES;
  }

  MDTRT_INLINE uint8_t& next() {
    uint8_t& byte = global<uint8_t>(address++);
    if (--left_in_run == 0) address += gap, left_in_run = run;
    return byte;
  }
};

MDTRT_INLINE Cursor cursor_at(const Region& region, uint32_t position, uint64_t byte) {
  const uint64_t start = region.address + position * region.piece_stride;
  byte += region.first;
  if (region.run == 0) return {start + byte};
  const uint64_t runs = byte / region.run, within = byte - runs * region.run;
  return {start + runs * region.run_stride + within, region.run - within, region.run,
          region.run_stride - region.run};
}

// The same for a vector that lies within one run, with a multiplication for the division.
MDTRT_INLINE uint64_t address_in_runs(const Region& region, uint32_t position, uint32_t byte) {
  const uint32_t low = region.run_inverse, high = region.run_inverse >> 32;
  const uint32_t runs = (uint64_t{byte} * high + __umulhi(byte, low)) >> 32;
  const uint32_t gap = region.run_stride - region.run, stride = region.piece_stride;
  return region.address + (position * stride + byte + runs * gap);
}

// Reads up to a vector, and pads it with zeros.
__device__ __noinline__ Vector load_bytes(Cursor cursor, int64_t count) {
  if (count >= VECTOR_BYTES && cursor.at_whole_vector()) return global<Vector>(cursor.address);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < VECTOR_BYTES; ++i) {
    if (i < count) words[i / 4] |= uint32_t{cursor.next()} << (i % 4 * 8);
  }
  return {words[0], words[1], words[2], words[3]};
}

// Writes up to a vector.
__device__ __noinline__ void store_bytes(Cursor cursor, int64_t count, Vector value) {
  if (count >= VECTOR_BYTES && cursor.at_whole_vector()) {
    global<Vector>(cursor.address) = value;
    return;
  }
  const uint32_t words[4] = {value.x, value.y, value.z, value.w};
#pragma unroll
  for (int i = 0; i < VECTOR_BYTES; ++i) {
    if (i < count) cursor.next() = static_cast<uint8_t>(words[i / 4] >> (i % 4 * 8));
  }
}

// A token is one int32 of 0, at any alignment. Every thread of a grid may call this.
MDTRT_INLINE void write_token(uint64_t token) {
  if (token && block_in_grid() == 0 && threadIdx.x < sizeof(int32_t)) {
    global<uint8_t>(token + threadIdx.x) = 0;
  }
}

// What a kernel may assume about where tensors start and end.
enum class Alignment { kNone, kRuns, kVectors, kTiles };

// One lane's part of a warp's *tile*: consecutive lines of a contiguous tensor, which may end
// early.
template <Alignment kAlignment>
class Tile {
 public:
  static constexpr bool kAligned = kAlignment != Alignment::kNone;
  static constexpr bool kIsWhole = kAlignment == Alignment::kTiles;

  MDTRT_INLINE Tile(uint64_t first_line, uint32_t most_lines, uint64_t tensor_bytes) {
    start_ = first_line * LINE_BYTES;
    const uint64_t rest = start_ < tensor_bytes ? tensor_bytes - start_ : 0;
    bytes_ = most_lines * LINE_BYTES;
    if (kAlignment != Alignment::kTiles && rest < bytes_) bytes_ = static_cast<int32_t>(rest);
    at_ = start_ + lane_id() * VECTOR_BYTES;
    left_ = bytes_ - static_cast<int32_t>(lane_id() * VECTOR_BYTES);
  }

  MDTRT_INLINE uint32_t bytes() const { return bytes_; }
  MDTRT_INLINE uint32_t lines() const { return (bytes_ + LINE_BYTES - 1) / LINE_BYTES; }
  // The lines in which this lane has bytes.
  MDTRT_INLINE uint32_t lane_lines() const {
    return kAlignment == Alignment::kTiles ? lines() : (left_ + LINE_BYTES - 1) / LINE_BYTES;
  }
  // Where this lane's vector of `line` lies in the tensor, and how many of its bytes exist.
  MDTRT_INLINE uint64_t offset(uint32_t line) const { return at_ + line * LINE_BYTES; }
  MDTRT_INLINE int32_t left(uint32_t line) const {
    if (kAlignment == Alignment::kTiles) return VECTOR_BYTES;
    return left_ - static_cast<int32_t>(line * LINE_BYTES);
  }

  static MDTRT_INLINE Vector load_at(uint64_t address, int32_t left, bool again = true) {
    if (left <= 0) return {};
    if (!kAligned) return load_bytes({address}, left);
    return again ? global<Vector>(address) : load_once(address);
  }

  MDTRT_INLINE Vector load(uint64_t tensor, uint32_t line, bool again = true) const {
    return load_at(tensor + offset(line), left(line), again);
  }

  template <uint32_t kLines>
  MDTRT_INLINE void load_lines(uint64_t tensor, Slots& values, bool again = false) const {
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) values[i] = load(tensor, i, again);
  }

  // Stores a vector's elements after shrinking each to the same fraction of its size.
  template <class Packed>
  MDTRT_INLINE void store(uint64_t tensor, uint32_t line, Packed value) const {
    constexpr uint32_t kShrink = VECTOR_BYTES / sizeof(Packed);
    const uint64_t address = tensor + at_ / kShrink + line * (LINE_BYTES / kShrink);
    if (left(line) <= 0) return;
    if (kAligned) {
      global<Packed>(address) = value;
    } else {
      Vector padded{};
      memcpy(&padded, &value, sizeof(value));
      store_bytes({address}, min(left(line), int32_t{VECTOR_BYTES}) / kShrink, padded);
    }
  }

  // Asks L2 for the whole tile. All lanes call this together.
  MDTRT_INLINE void prefetch_lines(uint64_t tensor) const {
#if __CUDA_ARCH__ >= 900
    if (kAlignment == Alignment::kTiles) return prefetch_range(tensor + start_, bytes_);
#endif
    // SLOTS lines are one cache line for each lane.
    if (static_cast<int32_t>(lane_id() * kCacheLineBytes) < bytes_) {
      prefetch(tensor + at_ + lane_id() * (kCacheLineBytes - VECTOR_BYTES));
    }
  }

  // Asks L1 for this lane's vectors, of a tensor whose elements are twice as long if `is_wide`.
  template <uint32_t kLines>
  MDTRT_INLINE void prefetch_near_lines(uint64_t tensor, uint32_t is_wide) const {
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (left(i) > 0) prefetch_near(tensor + (offset(i) << is_wide));
    }
  }

 private:
  uint64_t start_;
  uint64_t at_;
  int32_t bytes_;
  int32_t left_;
};

}  // namespace mdtrt
