"""Small functions that Horovod programs import."""

import tensorflow as tf

from horovod.common.util import num_rank_is_power_2 as check_num_rank_power_of_2
from horovod.common.util import resolve_op as handle_average_backwards_compatibility

__all__ = [
    "_executing_eagerly",
    "check_num_rank_power_of_2",
    "handle_average_backwards_compatibility",
]

_executing_eagerly = tf.executing_eagerly
