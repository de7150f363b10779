#!/bin/bash
# sbatch deploy/slurm/train.sbatch python train.py
# For GPUs, add --gpus-per-node and as many tasks on each node.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2

# The flag also ends the step if a rank dies before it has called init().
exec srun --kill-on-bad-exit "$@"
