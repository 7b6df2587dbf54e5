#!/bin/bash
#SBATCH --job-name=ccl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch cluster/train.sbatch --recipe ilsvrc/resnet50-large-batch --data DIR --out RUN
#
# Slurm starts one rank a task, so its signals reach the ranks with no launcher in between. Two minutes before
# the time limit they save and exit with status 75. The job then goes back into the queue, and resumes from RUN.
# After pre-emption or a node failure Slurm requeues it by itself.
set -u

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# shellcheck disable=SC2016  # each task expands these itself
srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec ccl train "$@"' ccl "$@"
status=$?

# 138 is the same signal outside the training loop, where there is nothing to save.
if [ "$status" -eq 75 ] || [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
