"""Compression by casting to float16, for a framework that says how to cast."""

from collections.abc import Callable
from typing import Any

from horovod.common.compression import Compressor, NoneCompressor


def compression_classes(
    is_float: Callable[[Any], bool], cast: Callable[[Any, Any], Any]
) -> tuple[Any, Any]:
    """Returns the framework's FP16Compressor and Compression."""

    class FP16Compressor(Compressor):
        @staticmethod
        def compress(tensor: Any) -> tuple[Any, Any]:
            return (cast(tensor, "float16"), tensor.dtype) if is_float(tensor) else (tensor, None)

        @staticmethod
        def decompress(tensor: Any, ctx: Any) -> Any:
            return tensor if ctx is None else cast(tensor, ctx)

    class Compression:
        none = NoneCompressor
        fp16 = FP16Compressor

    return FP16Compressor, Compression


def compressed(compression: Any, tensors: Any, reduce: Callable[[list[Any]], Any]) -> list[Any]:
    """Applies `reduce` to the tensors in their compressed form."""
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = reduce([tensor for tensor, _ in pairs]) if pairs else []
    return [compression.decompress(x, ctx) for x, (_, ctx) in zip(results, pairs, strict=True)]
