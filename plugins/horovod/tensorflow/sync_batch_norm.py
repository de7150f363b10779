"""Batch normalization whose statistics span the ranks."""

from typing import Any

import tensorflow as tf

from horovod._keras.names import without_keras_number
from horovod._keras.versions import default_keras
from horovod.common.arrays import Collective
from horovod.common.constants import ALLREDUCE
from horovod.tensorflow.kernels import guard, run


def _exact_moments(inputs: Any, axes: Any, keep_dims: bool) -> list[Any]:
    """The tf.nn.moments() of older TensorFlows has a wrong second derivative."""
    deviations = inputs - tf.reduce_mean(inputs, axes, keepdims=True)
    return [tf.reduce_mean(each, axes, keep_dims) for each in (inputs, tf.square(deviations))]


class SyncBatchNormalization(default_keras().layers.BatchNormalization):  # type: ignore[misc]
    """Averages each rank's mean and mean of squares, so the ranks' batches should be equal."""

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is None or fused:
            raise ValueError("SyncBatchNormalization does not support fused=True")
        if hasattr(self, "_fused_batch_norm"):  # Keras 2, whose fused kernel skips _moments().
            kwargs["fused"] = False
        super().__init__(**kwargs)
        self.supports_jit = False
        self._name_on_all_ranks = without_keras_number(self.name)

    def _no_sync_calculate_mean_and_var(
        self, inputs: Any, reduction_axes: Any, keep_dims: bool, mask: Any = None
    ) -> Any:
        """Keras 2's _moments() calls this."""
        if mask is not None:
            return super()._no_sync_calculate_mean_and_var(inputs, reduction_axes, keep_dims, mask)
        return _exact_moments(inputs, reduction_axes, keep_dims)

    def _local_moments(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain_keras_3 = len(args) == 1 and args[0] is None and not self.synchronized
        if is_plain_keras_3:  # Its one further argument is the mask.
            return _exact_moments(inputs, self._reduction_axes, False)
        return super()._moments(inputs, *args, **kwargs)

    def _moments(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        mean, variance = self._local_moments(*args, **kwargs)
        # In float64, where the difference of two large squares keeps its digits.
        wide_mean, wide_variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
        own = tf.stack([wide_mean, wide_variance + tf.square(wide_mean)])
        tensors = [own, guard(self._name_on_all_ranks)]
        means, _ = run(Collective(ALLREDUCE), tensors, node="HorovodMoments")
        return tf.cast(means[0], mean.dtype), tf.cast(means[1] - tf.square(means[0]), mean.dtype)
