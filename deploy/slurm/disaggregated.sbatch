#!/usr/bin/env bash
# A decode server on the first node, which answers on port 30000, and a prefill server on each of the others.
#
#   sbatch disaggregated.sbatch MODEL [FLAGS]
#
#SBATCH --job-name=sluice
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Open requests get to finish before the time limit.
#SBATCH --signal=TERM@100
set -euo pipefail
: "${1:?Name the model: sbatch disaggregated.sbatch MODEL [FLAGS]}"

SLUICE_CLUSTER_KEY=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export SLUICE_CLUSTER_KEY

serve_on() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --mpi=none --cpu-bind=none \
        sluice serve --tp "$SLURM_GPUS_ON_NODE" --host 0.0.0.0 "${@:2}"
}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
prefill_servers=()
for node in "${nodes[@]:1}"; do
    serve_on "$node" --disaggregation-mode prefill "$@" &
    prefill_servers+=("$node:8998")
done
# The job lasts as long as this does: it outlives any prefill server, and computes prompts itself if all are gone.
serve_on "${nodes[0]}" --prefill-servers "${prefill_servers[@]}" --disaggregation-mode decode "$@"
