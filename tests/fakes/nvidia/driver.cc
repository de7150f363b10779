// Stands in for NVIDIA's driver, so that the real libhvd_cuda.so runs without a GPU. There are two
// GPUs, whose memory is the host's. It insists on a current context and on whole windows.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <set>

#include "tests/fakes/nvidia/kernels.h"
#include "tests/fakes/stream.h"

using hvd::fake::Stream;
using hvd::fake::WaitFor;

struct CUstream_st : Stream {};
struct CUevent_st {
  std::shared_ptr<std::atomic<bool>> reached;
};

namespace {

constexpr size_t kGranularity = 1 << 16;
thread_local int contexts = 0;
std::mutex pinned_mutex;
std::set<void*> pinned;

CUresult Valid(bool condition) { return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult InContext() { return contexts > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
void* At(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
std::atomic<uint64_t>& Counter(CUdeviceptr address) {
  return *static_cast<std::atomic<uint64_t>*>(At(address));
}
template <typename T, typename Value>
CUresult Give(T* place, Value value) {
  *place = (T)value;
  return CUDA_SUCCESS;
}
CUresult Queue(CUstream stream, std::function<void()> work) {
  stream->Add(std::move(work));
  return InContext();
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** words) {
  return Give(words, "refused by the fake");
}
CUresult cuDeviceGetCount(int* count) { return Give(count, 2); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return Valid((*device = ordinal) < 2); }
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return Give(&uuid->bytes[15], device); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return Give(value, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return Give(context, &pinned); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext) { return Give(&contexts, 1); }
CUresult cuCtxPushCurrent(CUcontext) { return Give(&contexts, contexts + 1); }
CUresult cuCtxPopCurrent(CUcontext*) { return Give(&contexts, contexts - 1); }
CUresult cuCtxGetStreamPriorityRange(int*, int*) { return InContext(); }

CUresult cuStreamCreate(CUstream* stream, unsigned) { return Give(stream, new CUstream_st); }
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}
CUresult cuStreamDestroy(CUstream stream) {
  delete stream;
  return InContext();
}
CUresult cuStreamQuery(CUstream stream) {
  return stream->dry() ? InContext() : CUDA_ERROR_NOT_READY;
}
CUresult cuStreamSynchronize(CUstream stream) {
  stream->Synchronize();
  return InContext();
}
CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned) {
  return Queue(stream, [=] { WaitFor([&] { return Counter(address) >= value; }); });
}
CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned) {
  return Queue(stream, [=] { Counter(address) = value; });
}

CUresult cuEventCreate(CUevent* event, unsigned) { return Give(event, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) {
  delete event;
  return InContext();
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  event->reached = std::make_shared<std::atomic<bool>>(false);
  return Queue(stream, [reached = event->reached] { *reached = true; });
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return Queue(stream, [reached = event->reached] { WaitFor([&] { return reached->load(); }); });
}

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  constexpr uint32_t kFatbinMagic = 0xba55ed50;
  return Valid(contexts > 0 && *static_cast<const uint32_t*>(image) == kFatbinMagic);
}
CUresult cuModuleUnload(CUmodule) { return InContext(); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return Give(function, hvd::fake::FindKernel(name));
}
CUresult cuFuncGetAttribute(int*, CUfunction_attribute, CUfunction) { return InContext(); }
CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  return Queue(stream, [=, launch = *static_cast<hvd::cuda::Launch*>(arguments[0])] {
    hvd::fake::RunKernel(kernel, blocks, threads, launch);
  });
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return Queue(stream, [=] { function(data); });
}
// As with pageable memory, the call returns once the copy is done.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  stream->Add([=] { std::memcpy(At(to), At(from), bytes); });
  return cuStreamSynchronize(stream);
}

CUresult cuMemHostRegister(void* start, size_t, unsigned) {
  const std::lock_guard lock(pinned_mutex);
  return pinned.insert(start).second ? InContext() : CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
}
CUresult cuMemHostUnregister(void* start) {
  const std::lock_guard lock(pinned_mutex);
  return Valid(pinned.erase(start) == 1);
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* start, unsigned) {
  return Give(address, start);
}

CUresult cuMemPoolCreate(CUmemoryPool*, const CUmemPoolProps*) { return CUDA_SUCCESS; }
CUresult cuMemPoolDestroy(CUmemoryPool) { return CUDA_SUCCESS; }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }
CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream) {
  return Give(address, std::malloc(bytes));
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool,
                                 CUstream stream) {
  return cuMemAllocAsync(address, bytes, stream);
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return Queue(stream, [=] { std::free(At(address)); });
}

// A handle is the descriptor of a memfd.
CUresult cuMemGetAllocationGranularity(size_t* unit, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return Give(unit, kGranularity);
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  if (bytes >> 36 != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = memfd_create("window", MFD_CLOEXEC);
  return Valid(bytes % kGranularity == 0 && ftruncate(*handle, bytes) == 0);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return Valid(close(handle) == 0); }
CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType, unsigned long long) {
  return Give(static_cast<int*>(fd), dup(handle));
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd,
                                        CUmemAllocationHandleType) {
  return Give(handle, dup(reinterpret_cast<intptr_t>(fd)));
}
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return Give(address, mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  return Valid(lseek(handle, 0, SEEK_END) == bytes &&
               mmap(At(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) !=
                   MAP_FAILED);
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc*, size_t) {
  return Valid(mprotect(At(address), bytes, PROT_READ | PROT_WRITE) == 0);
}
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return Valid(mprotect(At(address), bytes, PROT_NONE) == 0);
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  return Valid(munmap(At(address), bytes) == 0);
}
