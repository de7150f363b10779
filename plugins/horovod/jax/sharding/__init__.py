"""DistributedOptimizer(sharded=True).

Optax's update is traced for the whole model (program.py). Each operation is then assigned to the
owners of one parameter, or to all members (placing.py), and a member runs its part (running.py).
So shapes, means and random numbers are those of the plain optimizer, whatever rows a member has.
"""
