/* libhvd: the C ABI through which a training process reaches its host's agent.
 *
 * Every function may be called from any thread. A function that fails returns its status and leaves
 * a message for hvd_last_error(). Structures that start with `struct_size` may grow at their end;
 * zero them, then set it to their sizeof. */
#ifndef HVD_HVD_H_
#define HVD_HVD_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HVD_API __attribute__((visibility("default")))

/* Calls beyond these limits are refused with HVD_INVALID_ARGUMENT. */
#define HVD_MAX_RANKS 1048576
#define HVD_MAX_NAME_BYTES 1024
#define HVD_MAX_DIMS 32
#define HVD_MAX_TENSOR_ELEMENTS (INT64_C(1) << 40) /* A dimension of 0 counts as 1. */
#define HVD_MAX_GROUP_TENSORS 8192
#define HVD_MAX_IN_FLIGHT 32768
#define HVD_MAX_PROCESS_SETS 1024   /* Besides the global set. */
#define HVD_MAX_ALLTOALL_RANKS 2048 /* Only for uneven splits. */
/* For allgather, gather and scatter: the set's ranks times the group's tensors. */
#define HVD_MAX_ALLGATHER_PARTS 8388608
#define HVD_MAX_SHARES 524288 /* In one collective. A share counts once for each 2^31 elements. */

#define HVD_GLOBAL_PROCESS_SET 0
#define HVD_CPU (-1)
#define HVD_ANY_RANK (-1)

typedef enum hvd_status {
  HVD_OK = 0,
  HVD_PENDING = 1,          /* Not finished yet. No message. */
  HVD_INVALID_ARGUMENT = 2, /* This rank's call is wrong. The job goes on. */
  HVD_MISMATCH = 3,         /* The ranks' calls can't be carried out together. The job goes on. */
  HVD_UNSUPPORTED = 4,      /* Such as Adasum on three ranks. The job goes on. */
  HVD_OUT_OF_MEMORY = 5,    /* A result could not be allocated. The message gives the size. */
  HVD_SHUT_DOWN = 6,        /* A rank has called hvd_shutdown(). The session is over. */
  HVD_FAILED = 7,           /* A rank, an agent or a link failed. The session is over. */
  HVD_REMOVED = 8,          /* From hvd_init(): an elastic job no longer wants this process. */
  HVD_INTERRUPTED = 9       /* hvd_init()'s `interrupted` said so, or see hvd_op_abandon(). */
} hvd_status;

typedef enum hvd_dtype {
  HVD_UINT8 = 0,
  HVD_INT8 = 1,
  HVD_UINT16 = 2,
  HVD_INT16 = 3,
  HVD_UINT32 = 4,
  HVD_INT32 = 5,
  HVD_UINT64 = 6,
  HVD_INT64 = 7,
  HVD_FLOAT16 = 8,
  HVD_BFLOAT16 = 9,
  HVD_FLOAT32 = 10,
  HVD_FLOAT64 = 11,
  HVD_BOOL = 12,      /* Sum and Max are "or", Product and Min are "and". No Average, no scaling. */
  HVD_COMPLEX64 = 13, /* Complex numbers have no Min, Max or Adasum. */
  HVD_COMPLEX128 = 14
} hvd_dtype;

typedef enum hvd_reduce_op {
  HVD_AVERAGE = 0,
  HVD_SUM = 1,
  HVD_ADASUM = 2,
  HVD_MIN = 3,
  HVD_MAX = 4,
  HVD_PRODUCT = 5
} hvd_reduce_op;

typedef enum hvd_kind {
  HVD_ALLREDUCE = 0,
  HVD_ALLGATHER = 1,
  HVD_BROADCAST = 2,
  HVD_ALLTOALL = 3,
  HVD_REDUCESCATTER = 4,
  HVD_BARRIER = 5,
  HVD_JOIN = 6,               /* hvd_op_value() is the rank that joined last. */
  HVD_ADD_PROCESS_SET = 7,    /* Called by all ranks. hvd_op_value() is the new set's id. */
  HVD_REMOVE_PROCESS_SET = 8, /* Called by all ranks, with the set's id in `process_set`. */
  /* Like adding a set, but any rank may call it alone, one call at a time. All who ask for the same
   * ranks get the same id. The set lasts as long as the session. */
  HVD_FIND_PROCESS_SET = 9,
  /* An allgather whose result only the root gets. The others get a result with no rows. */
  HVD_GATHER = 10,
  /* Each member gets its rows of the root's input, cut as in a reducescatter. The others' inputs
   * are not read. They give the dtype and the shape of a row, and may have no rows. */
  HVD_SCATTER = 11,
  /* An allreduce, without Adasum, whose result only the root gets. The others' outputs are left
   * alone, and those that the library allocates have the shape [0]. */
  HVD_REDUCE = 12,
  /* The two halves of an allreduce. `values` deals out the elements of the tensors, laid end to end
   * in row-major order, and must be the same on all ranks. Outputs have the shapes of the inputs.
   * This one reduces each element into its owner's output, and leaves the others' alone. */
  HVD_REDUCE_SHARES = 13,
  /* Copies each element from its owner's input into every member's output. */
  HVD_GATHER_SHARES = 14
} hvd_kind;

/* One membership in one generation of a job, from hvd_init() to hvd_shutdown() or a failure. */
typedef struct hvd_session hvd_session;
/* One submitted collective, send or receive. */
typedef struct hvd_op hvd_op;

/* A view of the caller's memory. `shape` and `strides` are copied at submission. */
typedef struct hvd_tensor {
  void* data;
  const int64_t* shape;
  const int64_t* strides; /* In elements. NULL means row-major. */
  int32_t ndim;
  int32_t dtype;  /* An hvd_dtype. */
  int32_t device; /* HVD_CPU or a CUDA device ordinal. */
} hvd_tensor;

/* The caller calls hvd_wait() at once. If all ranks say so, a collective on the CPU takes a shorter
 * way that does not fuse. Ranks may differ in this flag. */
#define HVD_WILL_WAIT 1u
/* For CUDA tensors whose stream is unknown: all work so far on their GPU produces the inputs, and
 * `stream` is ignored. See hvd_gpu_can_order_all_streams(). If any stream is being captured into a
 * graph, the request is refused, and that capture is spoiled. */
#define HVD_AFTER_ALL_STREAMS 2u
/* A CUDA operation finishes only when the GPU has carried it out, so no stream needs ordering. */
#define HVD_FINISH_ON_GPU 4u

typedef struct hvd_request {
  size_t struct_size;
  int32_t kind; /* An hvd_kind. */
  int32_t process_set;
  /* Collectives of one kind match by name within a process set, in any order. Those without a name
   * (NULL) match in the order of their submission; a join starts that count afresh. Names that
   * end in ".~" and a number are for use in rotation: hvd does not assume that such a name always
   * means the same tensor. */
  const char* name;
  /* More than one tensor makes a group, which completes as a unit. Alltoall takes exactly one.
   * The memory must stay valid and untouched until the operation has finished. */
  int32_t tensor_count;
  const hvd_tensor* inputs;
  /* May equal `inputs` for allreduce, reduce, broadcast and shares. With NULL the library allocates
   * the results, as callers need when the size depends on other ranks: see hvd_op_output(). */
  const hvd_tensor* outputs;
  int32_t reduce_op; /* An hvd_reduce_op. This and the factors serve the kinds that reduce. */
  double prescale;
  double postscale;
  int32_t root_rank; /* For broadcast, gather, scatter and reduce: a global rank. */
  /* Alltoall: the rows for each member (NULL for equal parts). Adding a set: its ranks.
   * Shares: pairs of a member, numbered within the set, and the count of its next elements. */
  const int64_t* values;
  int32_t value_count;
  int32_t join_device; /* For join: HVD_CPU, or the device on which this rank contributes zeros. */
  void* stream;        /* For CUDA tensors: the stream whose work so far produces the inputs. */
  uint32_t flags;
  /* Called exactly once if hvd_submit() returns HVD_OK, on any thread, possibly before it returns.
   * It must not block or wait for an operation. It may read and free `op`. */
  void (*on_done)(hvd_op* op, void* context);
  void* context;
} hvd_request;

/* A send or a receive. They match if their process sets, names and tags are equal. Of those that
 * fit, a receive takes the oldest send of its peer, and a send goes to the oldest receive. The two
 * tensors may differ in shape and strides. If they differ in dtype, in their number of elements or
 * in being on a GPU, both operations fail with HVD_MISMATCH. */
typedef struct hvd_message {
  size_t struct_size;
  const hvd_tensor* tensor; /* Its memory must stay valid and untouched until the operation ends. */
  int32_t process_set;
  int32_t peer; /* The global rank of another member. A receive may give HVD_ANY_RANK. */
  int64_t tag;
  const char* name; /* Keeps apart the messages of different parts of a program. NULL is "". */
  /* The rest is as in hvd_request. */
  void* stream;
  uint32_t flags;
  void (*on_done)(hvd_op* op, void* context);
  void* context;
} hvd_message;

typedef struct hvd_init_options {
  size_t struct_size;
  /* If not NULL: only these of the launcher's ranks take part, renumbered in this order. */
  const int32_t* ranks;
  int32_t rank_count;
  /* Asked some times a second while waiting for other ranks. Nonzero gives up. */
  int (*interrupted)(void* context);
  void* context;
} hvd_init_options;

typedef struct hvd_topology {
  int32_t rank, size;
  int32_t local_rank, local_size;
  int32_t cross_rank, cross_size;
  int32_t is_homogeneous; /* Whether all hosts have the same number of ranks. */
  int32_t host_count;
  int64_t generation;
} hvd_topology;

HVD_API const char* hvd_version(void);
/* The message of this thread's last failed call. Valid until its next one. */
HVD_API const char* hvd_last_error(void);
/* Whether this build has the CUDA library. */
HVD_API int hvd_cuda_built(void);
/* Whether HVD_AFTER_ALL_STREAMS works here. It needs a driver for CUDA 12.5 or later. */
HVD_API int hvd_gpu_can_order_all_streams(void);
/* The version code of the NCCL that an agent would load, or 0. */
HVD_API int hvd_nccl_version(void);

/* Joins the job that the environment describes, or is rank 0 of 1. `options` may be NULL. */
HVD_API hvd_status hvd_init(const hvd_init_options* options, hvd_session** session);
/* Finishes what is already scheduled, then ends the session for all ranks. Harmless if repeated,
 * after a failure, and in a forked child. */
HVD_API void hvd_shutdown(hvd_session* session);
/* Shuts down if need be. The session's operations stay valid until they are freed. */
HVD_API void hvd_session_free(hvd_session* session);
HVD_API const hvd_topology* hvd_session_topology(const hvd_session* session);
/* Waits until this rank's GPU has carried out all finished operations, then returns HVD_OK if the
 * session has not failed. Only then are their results known to be right. */
HVD_API hvd_status hvd_session_check(hvd_session* session);
/* Whether a call on this session or its operations has returned HVD_FAILED or HVD_SHUT_DOWN. A
 * framework's graph hides such a status inside an error of its own. */
HVD_API int hvd_session_reported_end(const hvd_session* session);
/* The route of a set's CUDA tensors, such as "peer". NULL until one of their operations has
 * finished. */
HVD_API const char* hvd_gpu_route(const hvd_session* session, int32_t process_set);

#define HVD_HOSTS_ADDED 1u
#define HVD_HOSTS_REMOVED 2u
/* The changes that wait for the next generation of an elastic job. Ranks learn of them at
 * different times, so they must agree through a collective before they act. */
HVD_API uint32_t hvd_host_updates(const hvd_session* session);

HVD_API hvd_status hvd_start_timeline(hvd_session* session, const char* path, int mark_cycles);
HVD_API hvd_status hvd_stop_timeline(hvd_session* session);

HVD_API hvd_status hvd_submit(hvd_session* session, const hvd_request* request, hvd_op** op);
/* Only the two ranks take part. A send finishes only once a receive has matched it, so two ranks
 * that both wait for a send first wait for ever. On success hvd_op_value() is the peer's global
 * rank. A rank may have HVD_MAX_IN_FLIGHT of these, besides its collectives. */
HVD_API hvd_status hvd_send(hvd_session* session, const hvd_message* message, hvd_op** op);
HVD_API hvd_status hvd_receive(hvd_session* session, const hvd_message* message, hvd_op** op);
/* Returns the operation's outcome, or HVD_PENDING after `timeout_ms`: 0 polls, and -1 is no limit.
 * A CUDA operation has finished once it is queued on the device: see hvd_op_order_stream(). */
HVD_API hvd_status hvd_wait(hvd_op* op, int32_t timeout_ms);
/* Says where the program waits, such as "train.py:42", for reports on stalls. Worth calling only
 * after an hvd_wait() has run out of time. */
HVD_API void hvd_op_note_location(hvd_op* op, const char* location);
/* For a caller that has waited too long. Once this returns, the operation no longer uses the
 * caller's memory on the CPU. One that still waits for other ranks goes on with a copy of its
 * inputs, so that late ranks get the right result, and ends with HVD_INTERRUPTED. One that is under
 * way, or on a GPU, gets another second, and then fails the session with `reason`. A receive that
 * has no partner yet is withdrawn at once.
 * Returns 0 if the operation has finished by itself instead. */
HVD_API int hvd_op_abandon(hvd_op* op, const char* reason);
/* The ranks that had not submitted the operation a moment ago, such as "rank 2 on host b". Empty
 * until hvd_wait() has waited a second or two. Valid until this thread's next call of it. */
HVD_API const char* hvd_op_missing_ranks(const hvd_op* op);
/* After a CUDA operation has finished: makes `stream`, and the stream of its submission, wait for
 * the results. Call it before the tensors are read or freed. Does nothing for CPU tensors.
 * It may be called again for other streams, by one thread at a time. Like hvd_submit(), it refuses
 * a stream that is being captured into a graph. */
HVD_API hvd_status hvd_op_order_stream(hvd_op* op, void* stream);
/* A result that the library allocated: row-major, 64-byte aligned, valid until hvd_op_free(). */
HVD_API hvd_status hvd_op_output(const hvd_op* op, int32_t index, hvd_tensor* output);
/* The rows that came from each member: in an alltoall, or to the root in a gather's first tensor.
 */
HVD_API const int64_t* hvd_op_received_splits(const hvd_op* op, int32_t* count);
HVD_API int64_t hvd_op_value(const hvd_op* op);
/* An unfinished operation goes on, and still uses its tensors. Results on a GPU are released
 * after the work so far of the streams given to hvd_op_order_stream(), which must still exist. */
HVD_API void hvd_op_free(hvd_op* op);

#ifdef __cplusplus
}
#endif

#endif /* HVD_HVD_H_ */
