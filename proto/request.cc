#include "proto/request.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/splits.h"

namespace hvd {
namespace {

// Unlike StrCat, tells apart any two factors.
std::string Exactly(double value) {
  std::string text(32, '\0');
  text.resize(std::to_chars(text.data(), text.data() + text.size(), value).ptr - text.data());
  return text;
}

}  // namespace

int64_t TensorSpec::elements() const {
  int64_t product = 1;
  for (const int64_t extent : shape) product *= extent;
  return product;
}

bool TensorSpec::IsValid() const {
  if (static_cast<int>(dtype) >= kDTypeCount || shape.size() > kMaxDims) return false;
  int64_t product = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(product, std::max<int64_t>(extent, 1), &product)) {
      return false;
    }
  }
  return product <= kMaxTensorElements;
}

int64_t Signature::bytes() const {
  int64_t sum = 0;
  for (const TensorSpec& tensor : tensors) sum += tensor.bytes();
  return sum;
}

size_t Signature::RowsPerMember(size_t members) const {
  if (kind == Kind::kAlltoall) return members;
  return kind == Kind::kAllgather || kind == Kind::kGather || kind == Kind::kScatter
             ? tensors.size()
             : 0;
}

bool Signature::HasRowsOf(size_t count, size_t senders, size_t members) const {
  if (kind == Kind::kAlltoall) {
    if (members > kMostMembersWithFullSplits && count == senders) return true;
    if (members > kMaxAlltoallRanks) return false;
  }
  return count == senders * RowsPerMember(members);
}

bool Signature::CanReduce(DType dtype) const {
  if (dtype == DType::kBool && (op == ReduceOp::kAverage || prescale != 1 || postscale != 1)) {
    return false;
  }
  if (op == ReduceOp::kMin || op == ReduceOp::kMax) return !IsComplex(dtype);
  return op != ReduceOp::kAdasum || IsFloat(dtype);
}

std::string Signature::Describe() const {
  std::string text = NameOf(kind);
  if (Reduces()) {
    absl::StrAppend(&text, " (", NameOf(op));
    if (prescale != 1) absl::StrAppend(&text, ", prescale ", Exactly(prescale));
    if (postscale != 1) absl::StrAppend(&text, ", postscale ", Exactly(postscale));
    text += ")";
  }
  if (TraitsOf(kind).rooted) {
    const bool collects = kind == Kind::kGather || kind == Kind::kReduce;
    absl::StrAppend(&text, collects ? " to root " : " from root ", root);
  }
  if (!values.empty()) absl::StrAppend(&text, " [", absl::StrJoin(values, ", "), "]");
  for (const TensorSpec& tensor : tensors) {
    std::string dims = absl::StrJoin(tensor.shape, ", ");
    if (RowsPerMember(1) > 0 && !dims.empty()) dims[0] = '*';
    absl::StrAppend(&text, &tensor == tensors.data() ? " of " : ", ", NameOf(tensor.dtype), "[",
                    dims, "]");
  }
  return on_device ? text + " on a GPU" : text;
}

bool Signature::operator==(const Signature& other) const = default;

bool Signature::IsValid() const {
  if (static_cast<int>(kind) >= kKindCount || static_cast<int>(op) >= kReduceOpCount ||
      !std::isfinite(prescale) || !std::isfinite(postscale)) {
    return false;
  }
  if (!Reduces() && op != ReduceOp::kSum) return false;
  for (const TensorSpec& tensor : tensors) {
    if (Reduces() && !CanReduce(tensor.dtype)) return false;
  }
  if (kind == Kind::kAlltoall) return tensors.size() == 1;
  if (TraitsOf(kind).has_tensors) return !tensors.empty() && tensors.size() <= kMaxGroupTensors;
  return tensors.empty() && !on_device && (kind != Kind::kRemoveProcessSet || values.size() == 1);
}

}  // namespace hvd
