#!/usr/bin/env bash
# One server whose layers are split over every GPU of the job. The first node answers on port 30000.
#
#   sbatch multi-node.sbatch MODEL [FLAGS]
#
#SBATCH --job-name=sluice
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Open requests get to finish before the time limit.
#SBATCH --signal=TERM@100
set -euo pipefail
: "${1:?Name the model: sbatch multi-node.sbatch MODEL [FLAGS]}"

SLUICE_CLUSTER_KEY=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export SLUICE_CLUSTER_KEY

srun --mpi=none --cpu-bind=none \
    sluice-node --tp "$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" --host 0.0.0.0 "$@"
