// T.print, in the format of TileLang's own header.
#include "lanes.h"
#include "tl_templates/ascend/debug.h"

namespace ascend_sim {
namespace {

std::string text_of(Address value) {
  if (value.type == Type::u64) return std::to_string(*reinterpret_cast<const uint64_t*>(value.bytes));
  if (value.type == Type::s64) return std::to_string(*reinterpret_cast<const int64_t*>(value.bytes));
  uint32_t bits = 0;
  std::memcpy(&bits, value.bytes, width_of(value.type));
  if (is_integer(value.type)) return std::to_string(integer_of(value.type, bits));
  return std::to_string(value.type == Type::f32 ? std::bit_cast<float>(bits) : widen(value.type, bits));
}

void print_line(const char* message, const std::string& rest) {
  std::printf("msg='%s' BlockIdx=%d%s\n", message, int(block_idx), rest.c_str());
  std::fflush(stdout);
}

}  // namespace

void debug_print_msg(const char* message) { print_line(message, ""); }

void print_value(const char* message, const char* buffer, int index, Address value) {
  const std::string place = buffer ? "buffer=" + std::string(buffer) + ", index=" + std::to_string(index) + ", " : "";
  print_line(message, ": " + place + "dtype=" + name_of(value.type) + " value=" + text_of(value));
}

}  // namespace ascend_sim
