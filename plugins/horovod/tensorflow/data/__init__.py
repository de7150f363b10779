"""A tf.data service beside the training job. See docs/tensorflow.md."""
