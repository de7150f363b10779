// The encoding of records, small enough for training processes, which do not load Protocol Buffers.
// A record lists its fields once, in `static void Fields(auto& self, auto& visit)`. Integers are
// zigzag varints; strings and sequences start with their length, and variants with their index.
#ifndef HVD_PROTO_WIRE_H_
#define HVD_PROTO_WIRE_H_

#include <bit>
#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>

#include "absl/strings/string_view.h"

namespace hvd::wire {

template <typename T>
concept Integer = std::is_integral_v<T> || std::is_enum_v<T>;

template <typename T>
concept Sequence = requires(T& sequence) {
  sequence.emplace_back();
};

// How shared values are coded. Links between agents replace this with a cache.
struct Inline {
  template <typename T>
  void Write(auto& writer, const std::shared_ptr<const T>& value) {
    writer(*value);
  }
  template <typename T>
  void Read(auto& reader, std::shared_ptr<const T>& value) {
    auto fresh = std::make_shared<T>();
    reader(*fresh);
    value = std::move(fresh);
  }
};

template <typename Sharing>
class Writer {
 public:
  Writer(std::string& output, Sharing& sharing) : output_(output), sharing_(sharing) {}

  void operator()(const auto&... fields) { (Write(fields), ...); }

 private:
  template <Integer T>
  void Write(const T& value) {
    const auto number = static_cast<int64_t>(value);
    uint64_t rest = (static_cast<uint64_t>(number) << 1) ^ static_cast<uint64_t>(number >> 63);
    for (; rest >= 0x80; rest >>= 7) output_.push_back(static_cast<char>(rest | 0x80));
    output_.push_back(static_cast<char>(rest));
  }
  // XORed with 1.0, so that the most common scale factor takes one byte.
  void Write(const double& value) {
    Write(std::bit_cast<int64_t>(value) ^ std::bit_cast<int64_t>(1.0));
  }
  void Write(const std::string& value) {
    Write(value.size());
    output_ += value;
  }
  template <typename... T>
  void Write(const std::variant<T...>& value) {
    Write(value.index());
    std::visit([this](const auto& alternative) { this->Write(alternative); }, value);
  }
  template <typename T>
  void Write(const std::shared_ptr<const T>& value) {
    sharing_.Write(*this, value);
  }
  template <typename T>
  void Write(const T& value) {
    if constexpr (Sequence<T>) {
      Write(value.size());
      for (const auto& element : value) Write(element);
    } else if constexpr (!std::is_empty_v<T>) {
      T::Fields(value, *this);
    }
  }

  std::string& output_;
  Sharing& sharing_;
};

// Never reads beyond its input, and allocates only in proportion to it. A record with a method
// `bool IsValid() const` is checked as soon as it has been read.
template <typename Sharing>
class Reader {
 public:
  Reader(absl::string_view input, Sharing& sharing) : input_(input), sharing_(sharing) {}

  void operator()(auto&... fields) { (Read(fields), ...); }
  void Fail() {
    failed_ = true;
    input_ = {};
  }
  bool succeeded() const { return !failed_ && input_.empty(); }

 private:
  template <Integer T>
  void Read(T& value) {
    uint64_t bits = 0;
    for (int shift = 0;; shift += 7) {
      if (input_.empty() || shift > 63) return Fail();
      const auto byte = static_cast<uint8_t>(input_.front());
      input_.remove_prefix(1);
      bits |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    const auto number = static_cast<int64_t>((bits >> 1) ^ (0 - (bits & 1)));
    value = static_cast<T>(number);
    if (static_cast<int64_t>(value) != number) Fail();
  }
  void Read(double& value) {
    int64_t bits = 0;
    Read(bits);
    value = std::bit_cast<double>(bits ^ std::bit_cast<int64_t>(1.0));
  }
  void Read(std::string& value) {
    const size_t length = ReadLength();
    value.assign(input_.data(), length);
    input_.remove_prefix(length);
  }
  template <typename... T>
  void Read(std::variant<T...>& value) {
    size_t index = 0;
    Read(index);
    if (index >= sizeof...(T)) return Fail();
    size_t at = 0;
    ((at++ == index ? Read(value.template emplace<T>()) : void()), ...);
  }
  template <typename T>
  void Read(std::shared_ptr<const T>& value) {
    sharing_.Read(*this, value);
  }
  template <typename T>
  void Read(T& value) {
    if constexpr (Sequence<T>) {
      for (size_t left = ReadLength(); left > 0 && !failed_; --left) Read(value.emplace_back());
    } else if constexpr (!std::is_empty_v<T>) {
      T::Fields(value, *this);
      if constexpr (requires { value.IsValid(); }) {
        if (!failed_ && !value.IsValid()) Fail();
      }
    }
  }
  size_t ReadLength() {
    size_t length = 0;
    Read(length);
    if (length <= input_.size()) return length;
    Fail();
    return 0;
  }

  absl::string_view input_;
  Sharing& sharing_;
  bool failed_ = false;
};

template <typename Sharing = Inline>
std::string Encode(const auto& record, Sharing&& sharing = {}) {
  std::string bytes;
  Writer<std::remove_reference_t<Sharing>>(bytes, sharing)(record);
  return bytes;
}

// `record` must be freshly constructed.
template <typename Sharing = Inline>
[[nodiscard]] bool Decode(absl::string_view bytes, auto& record, Sharing&& sharing = {}) {
  Reader<std::remove_reference_t<Sharing>> reader(bytes, sharing);
  reader(record);
  return reader.succeeded();
}

}  // namespace hvd::wire

namespace hvd {

// Calls whichever of `handlers` fits the variant's value.
template <typename... Handlers>
decltype(auto) Match(auto&& variant, Handlers... handlers) {
  struct Overloads : Handlers... {
    using Handlers::operator()...;
  };
  return std::visit(Overloads{handlers...}, std::forward<decltype(variant)>(variant));
}

}  // namespace hvd

#endif  // HVD_PROTO_WIRE_H_
