#ifndef HVD_DAEMON_EXCHANGE_COMPRESSING_COLLECTIVES_H_
#define HVD_DAEMON_EXCHANGE_COMPRESSING_COLLECTIVES_H_

#include <memory>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "backends/compression/compressor.h"
#include "proto/records.h"

namespace hvd {

// Compresses the float32 sums of a back end. Error feedback needs to know which tensors a chunk
// holds. The batch tells: its float32 tensors lie end to end, in the batch's order.
class CompressingCollectives final : public Collectives {
 public:
  CompressingCollectives(std::unique_ptr<Collectives> plain, Compression compression)
      : plain_(std::move(plain)), compressor_(compression) {}

  // Call it before the collectives of each batch.
  void Expect(const Batch& batch);

  absl::Status Allreduce(void* data, int64_t count, DType dtype, ReduceOp op) override;
  absl::Status ReduceScatter(void* data, std::span<const int64_t> offsets, DType dtype,
                             ReduceOp op) override {
    return plain_->ReduceScatter(data, offsets, dtype, op);
  }
  absl::Status ReduceScatterTensors(void* data, std::span<const int64_t> offsets, DType dtype,
                                    ReduceOp op, const ScatteredTensors& tensors) override;
  absl::Status Broadcast(std::span<std::byte> data, int root) override {
    return plain_->Broadcast(data, root);
  }
  absl::Status Allgather(std::byte* data, std::span<const int64_t> offsets) override {
    return plain_->Allgather(data, offsets);
  }
  absl::Status Alltoall(std::span<const std::span<std::byte>> sends,
                        std::span<const std::span<std::byte>> receives) override {
    return plain_->Alltoall(sends, receives);
  }

 private:
  struct Tensor {
    std::string name;
    int64_t count = 0;
    int64_t summed = 0;
  };

  const std::unique_ptr<Collectives> plain_;
  Compressor compressor_;
  std::vector<Tensor> tensors_;
  size_t next_ = 0;
};

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_COMPRESSING_COLLECTIVES_H_
