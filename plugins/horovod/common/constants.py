"""The enumerations of hvd.h, as plain integers."""

Average, Sum, Adasum, Min, Max, Product = range(6)

ALLREDUCE, ALLGATHER, BROADCAST, ALLTOALL, REDUCESCATTER, BARRIER, JOIN = range(7)
ADD_PROCESS_SET, REMOVE_PROCESS_SET, FIND_PROCESS_SET = range(7, 10)
GATHER, SCATTER, REDUCE, REDUCE_SHARES, GATHER_SHARES = range(10, 15)

INVALID_ARGUMENT, MISMATCH, UNSUPPORTED, OUT_OF_MEMORY, SHUT_DOWN, FAILED, REMOVED = range(2, 9)

CPU = -1
ANY_RANK = -1
GLOBAL_SET_ID = 0
HOSTS_ADDED, HOSTS_REMOVED = 1, 2
MAX_GROUP_TENSORS = 8192
# The reduce_op, prescale and postscale to pass to a collective that reduces nothing.
NO_REDUCTION = (Average, 1.0, 1.0)

DTYPE_NAMES = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "bool", "complex64", "complex128"),
)
DTYPES = {name: code for code, name in enumerate(DTYPE_NAMES)}
