#!/bin/bash
# sbatch deploy/slurm/resuming.sbatch python train.py
# After a preemption or `scontrol requeue`, the job resumes from its last commit.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id. To resume after a time limit, submit again with the same folder.
exec hvdrun --state-dir "${HVD_STATE_DIR:-state-$SLURM_JOB_ID}" --max-restarts 3 "$@"
