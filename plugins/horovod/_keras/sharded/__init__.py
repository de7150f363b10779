"""sharded=True for Keras 3: a rank has slots only for its share of the weights."""
