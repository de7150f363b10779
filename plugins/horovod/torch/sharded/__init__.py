"""DistributedOptimizer(sharded=True). See docs/sharding.md."""
