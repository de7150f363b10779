/* What the Python package's guards need of libhvd. Unlike hvd.h, this may change in any release. */
#ifndef HVD_GUARDS_H_
#define HVD_GUARDS_H_

#include "hvd/hvd.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sets a checksum of the bytes, and returns whether they are all finite numbers of that dtype. */
HVD_API int hvd_survey(const void* data, size_t bytes, int32_t dtype, uint64_t* checksum);

/* From now on, hvd_submit() looks for NaNs and infinities in what this rank puts into named sums
 * and averages on the CPU. It reads the first `bytes` of each tensor. 0 turns that off. */
HVD_API void hvd_scan_inputs(hvd_session* session, size_t bytes);

typedef struct hvd_sighting { /* An input that was not finite. */
  const void* data;
  int64_t elements;
} hvd_sighting;
/* Hands over up to `capacity` of the sightings since the last call, and returns how many. */
HVD_API size_t hvd_take_sightings(hvd_session* session, hvd_sighting* sightings, size_t capacity);

typedef struct hvd_vitals { /* Totals of this rank, in this session. */
  int64_t joins;
  double waited_seconds;
  double scanned_seconds;
} hvd_vitals;
HVD_API hvd_vitals hvd_session_vitals(const hvd_session* session);

typedef struct hvd_findings {
  uint32_t replica_differences; /* The checks that found this rank's parameters to differ. */
  uint32_t non_finite;          /* How often NaNs or infinities began here. */
  /* The shares of the job's time that are lost to this rank, and to its host's link. */
  float straggler_cost, link_cost;
  const char* latest; /* For people. */
} hvd_findings;
/* Shows them in `hvdctl status` and in the metrics. */
HVD_API void hvd_report_findings(hvd_session* session, const hvd_findings* findings);

#ifdef __cplusplus
}
#endif

#endif /* HVD_GUARDS_H_ */
