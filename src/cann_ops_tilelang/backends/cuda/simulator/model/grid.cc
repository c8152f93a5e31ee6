// The blocks of a launch. Each runs alone, until it ends or reaches a barrier of the whole grid.
#include <algorithm>
#include <deque>

#include "atomics.h"
#include "cuda_sim/places.h"
#include "mbarriers.h"
#include "memory.h"
#include "ordering.h"

namespace cuda_sim {

Index threadIdx, blockIdx, blockDim, gridDim;
int64_t block_number;

namespace {

constexpr size_t kStackBytes = 120 << 10;  // below the size at which malloc maps memory

// An H100's.
constexpr int kSms = 132, kBlocksOfSm = 32, kThreadsOfSm = 2048;
constexpr int kSharedBytesOfSm = 228 << 10, kReservedBytesOfBlock = 1 << 10;

// The threads that have come to the grid's barrier from one block, or the blocks that have from the grid.
struct Arrivals {
  int64_t count, round;
};

// A block on an SM. One that ends leaves its place, with the threads' stacks, to the next.
struct Resident {
  simulator::TaskGroup threads{kStackBytes};
  Arrivals arrivals = {};
  std::function<void()> restore_shared_memory, restore_mbarriers;
};

struct Grid {
  int64_t size, room;  // for so many blocks at once
  simulator::TaskGroup blocks{kStackBytes};
  std::deque<Resident> residents;
  Resident* running;
  Arrivals arrivals;
};

std::unique_ptr<Grid> grid;

void enter_block(int64_t number, Resident& resident) {
  const int64_t plane = number / gridDim.x;
  block_number = number;
  blockIdx = {uint(number % gridDim.x), uint(plane % gridDim.y), uint(plane / gridDim.y)};
  grid->running = &resident;
  start_block();
  for (auto reset :
       {reset_barriers, reset_copies, reset_mbarriers, reset_threads, reset_tma, reset_warpgroups, reset_warps}) {
    reset();
  }
}

// Returns whether this was the last of `expected` to come. It then has to start the next round.
bool arrive(Arrivals& arrivals, int64_t expected, simulator::TaskGroup& group, const char* what) {
  if (++arrivals.count == expected) return true;
  if (!wait_in(group, [&arrivals, round = arrivals.round] { return arrivals.round != round; })) {
    fail("deadlock", "", "only %lld of %lld %s reach a barrier of the grid", (long long)arrivals.count,
         (long long)expected, what);
  }
  return false;
}

}  // namespace

void run_grid(const simulator::Request& request) {
  const int64_t *sizes = request.grid, *extent = request.threads;
  gridDim = {uint(sizes[0]), uint(sizes[1]), uint(sizes[2])};
  blockDim = {uint(extent[0]), uint(extent[1]), uint(extent[2])};
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  grid = std::make_unique<Grid>();
  grid->size = sizes[0] * sizes[1] * sizes[2];
  grid->room = kSms * std::min<int64_t>({kBlocksOfSm, kThreadsOfSm / thread_count,
                                         kSharedBytesOfSm / (request.memory_bytes + kReservedBytesOfBlock)});
  clock = {.now = kLaunchTime, .grid_barrier = kLaunchTime};
  grid->blocks.run(grid->size, [&request](int number) {
    const size_t place = grid->arrivals.count;  // the earlier ones hold blocks that wait
    Resident& resident = place < grid->residents.size() ? grid->residents[place] : grid->residents.emplace_back();
    enter_block(number, resident);
    poison_shared_memory();
    run_threads(resident.threads, number % 2, [&request] { request.entry(request.arguments); });
  });
}

void release_grid() {
  grid.reset();
  forget_releases();
}

// The last thread of a block to come sets the block aside, and brings it back.
void sync_grid() {
  if (grid->size > grid->room) {
    fail("deadlock", "", "a barrier of the grid needs all %lld blocks at once, but an H100 holds at most %lld of them",
         (long long)grid->size, (long long)grid->room);
  }
  Resident& own = *grid->running;
  if (!arrive(own.arrivals, thread_count, own.threads, "threads")) return;
  const int64_t number = block_number;
  own.restore_shared_memory = set_shared_memory_aside();
  own.restore_mbarriers = set_mbarriers_aside();
  if (arrive(grid->arrivals, grid->size, grid->blocks, "blocks")) {
    grid->arrivals = {0, grid->arrivals.round + 1};
    order_grid();
    forget_releases();
  }
  enter_block(number, own);
  own.restore_shared_memory();
  own.restore_mbarriers();
  own.arrivals = {0, own.arrivals.round + 1};
}

}  // namespace cuda_sim
