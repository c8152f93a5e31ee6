// Replaces TileLang's header, whose assertions would end the process.
#pragma once

#include "ascend_sim/types.h"

namespace ascend_sim {

// model/printing.cc

void debug_print_msg(const char* message);
void print_value(const char* message, const char* buffer, int index, Address value);

template <typename T>
void debug_print_buffer_value(const char* message, const char* buffer, int index, T value) {
  if constexpr (std::is_same_v<T, bool>) {
    debug_print_buffer_value(message, buffer, index, uint8_t{value});
  } else {
    print_value(message, buffer, index, &value);
  }
}

void debug_print_var(const char* message, auto value) { debug_print_buffer_value(message, nullptr, 0, value); }

inline void device_assert_with_msg(bool condition, const char* message) {
  if (!condition) assertion_failed(message);
}

inline void device_assert(bool condition) { device_assert_with_msg(condition, "T.device_assert failed"); }

}  // namespace ascend_sim
