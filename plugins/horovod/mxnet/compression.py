"""Gradient compression for MXNet."""

import numpy as np

from horovod.common.casting import compression_classes
from horovod.common.compression import Compressor, NoneCompressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

FP16Compressor, Compression = compression_classes(
    lambda x: np.dtype(x.dtype).kind == "f", lambda x, dtype: x.astype(dtype, copy=False)
)
