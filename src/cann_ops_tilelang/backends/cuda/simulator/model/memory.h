// Global and shared memory, as the other units reach it.
#pragma once

#include "launch.h"

namespace cuda_sim {

void place_memory(const simulator::Request& request);
void poison_shared_memory();

// Returns what brings the running block's shared memory back, once other blocks have run.
std::function<void()> set_shared_memory_aside();

void release_memory();

// Such as "thread 3 reads x[12]".
std::string described(Access access, const Buffer& buffer, const void* address);

// Checks and records an access that `actor` makes for the running thread, at any alignment. A write has a `value`.
void touch(int actor, Access access, const Buffer& buffer, const void* address, size_t bytes, const void* value);

// Makes `actor` the writer of bytes that an asynchronous copy has written.
void take_over(int actor, const void* address, size_t bytes);

void require_alignment(const Buffer& buffer, const void* address, size_t alignment);

// Refuses an update of shared memory that still holds what the block started with.
void require_written(const Buffer& buffer, const void* address, size_t bytes);

bool is_shared(const void* address);

// Where an address lies in shared memory. Any other address is a fault.
uint32_t shared_offset(const Buffer& buffer, const void* address);

// The pattern that TMA and wgmma share: in rows of `span` bytes, the 16-byte pieces change places from row to row.
inline uint8_t* swizzled(uint32_t offset, uint32_t span) {
  return (uint8_t*)dynamic_shared() + (offset ^ (offset >> 3 & (span - 16)));
}

}  // namespace cuda_sim
