// The C ABI of hvd/guards.h.
#include <algorithm>
#include <cstdio>

#include "client/api/session_handle.h"
#include "client/api/survey.h"
#include "hvd/guards.h"

int hvd_survey(const void* data, size_t bytes, int32_t dtype, uint64_t* checksum) {
  // In pieces, so that the second pass finds the bytes in the cache.
  constexpr size_t kPieceBytes = 16 << 10;
  const std::span all(static_cast<const std::byte*>(data), bytes);
  bool finite = true;
  *checksum = 0;
  for (size_t at = 0; at < bytes; at += kPieceBytes) {
    const auto piece = all.subspan(at, std::min(kPieceBytes, bytes - at));
    *checksum = *checksum * 0x0100'0000'01B3 + hvd::Checksum(piece);
    finite = finite && hvd::AreFinite(piece, static_cast<hvd::DType>(dtype));
  }
  return finite ? 1 : 0;
}

void hvd_scan_inputs(hvd_session* session, size_t bytes) { session->scan.Limit(bytes); }

size_t hvd_take_sightings(hvd_session* session, hvd_sighting* sightings, size_t capacity) {
  return session->session->inherited() ? 0 : session->scan.Take({sightings, capacity});
}

hvd_vitals hvd_session_vitals(const hvd_session* session) {
  if (session->session->inherited()) return {};
  const uint64_t waited = session->session->link().own_block().waited_nanos;
  return {session->joins, static_cast<double>(waited) / 1e9, session->scan.seconds()};
}

void hvd_report_findings(hvd_session* session, const hvd_findings* findings) {
  if (session->session->inherited()) return;
  hvd::RankBlock& block = session->session->link().own_block();
  std::snprintf(block.finding, sizeof(block.finding), "%s", findings->latest);
  block.replica_differences = findings->replica_differences;
  block.non_finite = findings->non_finite;
  block.straggler_cost = findings->straggler_cost;
  block.link_cost = findings->link_cost;
}
