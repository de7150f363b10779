#include "backends/algorithms/ring.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "platform/status_macros.h"

namespace hvd {

std::vector<Range> Ring::Segments(const Payload& payload, Range slice) const {
  const int64_t limit = context_.options.segment_bytes;
  const int64_t bytes = slice.size() * payload.unit_bytes();
  // With one segment the link would idle while a site adds, so only small slices travel whole.
  const int64_t least = bytes > limit / 4 ? 2 : 1;
  const int64_t count = std::min(slice.size(), std::max(least, (bytes + limit - 1) / limit));
  std::vector<Range> segments(count);
  for (int64_t i = 0; i < count; ++i) segments[i] = slice.Part(i, count);
  return segments;
}

absl::Status Ring::Run(Payload& payload, std::span<const Range> slices, int first_step,
                       int end_step) {
  Transport& transport = context_.transport;
  const int reducing_steps = size() - 1;
  const int64_t origin = slices.front().begin;
  const bool reduces = first_step < reducing_steps;
  std::byte* const scratch =
      context_.incoming.Reserve(reduces ? (slices.back().end - origin) * payload.unit_bytes() : 0);
  const auto landing = [&](int step, Range segment) {
    const std::span<std::byte> wire = payload.Wire(segment);
    if (step >= reducing_steps) return wire;
    return std::span(scratch + (segment.begin - origin) * payload.unit_bytes(), wire.size());
  };
  const auto send = [&](int step, Range segment) {
    if (reduces && step <= reducing_steps) payload.Seal(segment);
    return transport.Send(Next(), payload.Wire(segment));
  };

  // Gloo sends nothing until the receive has been posted, so the receives of all steps come first.
  // A result can't overwrite data that has yet to be sent, because it is computed from that data.
  for (int step = first_step; step < end_step; ++step) {
    for (const Range segment : Segments(payload, slices[Before(step + 2)])) {
      HVD_RETURN_IF_ERROR(transport.Receive(Previous(), landing(step, segment)));
    }
  }
  for (const Range segment : Segments(payload, slices[Before(first_step + 1)])) {
    HVD_RETURN_IF_ERROR(send(first_step, segment));
  }
  int ranks_upstream = 0;
  for (int step = first_step; step < end_step; ++step) {
    if (step < reducing_steps) ranks_upstream += group_.weights[Before(step + 1)];
    for (const Range segment : Segments(payload, slices[Before(step + 2)])) {
      HVD_RETURN_IF_ERROR(transport.AwaitReceive());
      if (step < reducing_steps) {
        payload.Merge(segment, group_.weights[position()],
                      {landing(step, segment).data(), ranks_upstream});
      }
      if (step + 1 < end_step) HVD_RETURN_IF_ERROR(send(step + 1, segment));
    }
  }
  return transport.AwaitSends();
}

absl::Status Ring::Allreduce(Payload& payload, Range range) {
  std::vector<Range> slices(size());
  for (int i = 0; i < size(); ++i) slices[i] = range.Part(i, size());
  return Run(payload, slices, 0, 2 * (size() - 1));
}

absl::Status Ring::ReduceScatter(Payload& payload, std::span<const Range> slices) {
  return Run(payload, slices, 0, size() - 1);
}

absl::Status Ring::Allgather(Payload& payload, std::span<const Range> slices) {
  return Run(payload, slices, size() - 1, 2 * (size() - 1));
}

absl::Status Ring::Broadcast(std::span<std::byte> data, int root) {
  Transport& transport = context_.transport;
  const Payload payload(data.data(), 1);
  const std::vector<Range> segments = Segments(payload, {0, std::ssize(data)});
  const bool receives = position() != root;
  const bool sends = Before(-1) != root;
  for (const Range segment : segments) {
    if (receives) HVD_RETURN_IF_ERROR(transport.Receive(Previous(), payload.Wire(segment)));
  }
  for (const Range segment : segments) {
    if (receives) HVD_RETURN_IF_ERROR(transport.AwaitReceive());
    if (sends) HVD_RETURN_IF_ERROR(transport.Send(Next(), payload.Wire(segment)));
  }
  return transport.AwaitSends();
}

Grid::Grid(AlgorithmContext& context, const Group& group) {
  const int size = static_cast<int>(group.sites.size());
  const int rows = static_cast<int>(std::sqrt(size));
  columns_ = size / rows;
  const auto start = [&](int row) { return row * columns_ + std::min(row, size % rows); };
  int my_row = 0;
  while (start(my_row + 1) <= group.position) ++my_row;
  const int my_column = group.position - start(my_row);

  Group row;
  row.position = my_column;
  for (int at = start(my_row); at < start(my_row + 1); ++at) {
    row.sites.push_back(group.sites[at]);
    row.weights.push_back(group.weights[at]);
  }
  row_.emplace(context, std::move(row));
  if (my_column == columns_) return;

  Group column;
  column.position = my_row;
  for (int r = 0; r < rows; ++r) {
    column.sites.push_back(group.sites[start(r) + my_column]);
    column.weights.push_back(
        std::accumulate(group.weights.begin() + start(r), group.weights.begin() + start(r + 1), 0));
  }
  column_.emplace(context, std::move(column));
}

std::vector<int> Grid::Peers() const {
  std::vector<int> peers = row_->Peers();
  if (column_) std::ranges::copy(column_->Peers(), std::back_inserter(peers));
  return peers;
}

absl::Status Grid::Allreduce(Payload& payload, Range range) {
  std::vector<Range> slices(row_->size(), {range.end, range.end});
  for (int i = 0; i < columns_; ++i) slices[i] = range.Part(i, columns_);
  HVD_RETURN_IF_ERROR(row_->ReduceScatter(payload, slices));
  if (column_) HVD_RETURN_IF_ERROR(column_->Allreduce(payload, slices[row_->position()]));
  return row_->Allgather(payload, slices);
}

}  // namespace hvd
