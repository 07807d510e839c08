#!/usr/bin/env bash
# Trains on GPU nodes that CPU nodes feed, in one heterogeneous job:
#   sbatch deploy/slurm/train.sbatch /shared/data python train.py
#   sbatch deploy/slurm/train.sbatch /shared/data python examples/imagenet_ddp.py '/shared/data/train-*'
#
#SBATCH --job-name=train --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=4
#SBATCH hetjob
#SBATCH --nodes=4 --ntasks-per-node=1 --cpus-per-task=32 --mem=64G
set -euo pipefail
data=${1:?give the folder or URL that the job may read, then the command that trains}
shift

# Every step inherits these. Unlike arguments, they are hidden from the nodes' other users.
port=$((20000 + SLURM_JOB_ID % 10000))
FOREBAY_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export FOREBAY_TOKEN FOREBAY_SERVICE=$SLURMD_NODENAME:$port

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
forebay dispatcher --listen "0.0.0.0:$port" --allow "$data" &

# Each worker advertises the address by which it reaches the dispatcher. Training outlives a lost one.
# It spills to its node's own disk, as the default is in the home folder, which is usually shared.
# shellcheck disable=SC2016 # each node expands its own scratch folder
srun --het-group=1 --cpus-per-task=32 --no-kill --kill-on-bad-exit=0 \
    bash -c 'FOREBAY_SPILL=${FOREBAY_SPILL:-${SLURM_TMPDIR:-/tmp}} exec "$@"' - \
    forebay worker --dispatcher "$FOREBAY_SERVICE" --listen 0.0.0.0:0 &

# Tasks get what torchrun would set. This script runs on the first GPU node, and so does rank 0.
export MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=${MASTER_PORT:-$((port - 10000))}
# Some versions of srun do not inherit --cpus-per-task from the job.
cpus=${SLURM_CPUS_PER_TASK_HET_GROUP_0:-${SLURM_CPUS_PER_TASK:-1}}
# shellcheck disable=SC2016 # each task expands its own rank
srun --het-group=0 --cpus-per-task="$cpus" --kill-on-bad-exit=1 \
    bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec "$@"' - "$@"
