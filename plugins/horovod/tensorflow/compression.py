"""Gradient compression for TensorFlow."""

import tensorflow as tf

from horovod.common.casting import compression_classes
from horovod.common.compression import Compressor, NoneCompressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

FP16Compressor, Compression = compression_classes(lambda x: x.dtype.is_floating, tf.cast)
