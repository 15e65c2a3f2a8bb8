#!/usr/bin/env bash
# Starts Ray on a Slurm allocation and trains on it. Submit it from shared storage, with your environment active:
#   sbatch --nodes=4 recipes/slurm.sh dapo +task=math data.train_files=train.parquet
# The arguments are those of `grpo-plugins train`, with the recipe first. A requeued job resumes its run.
# In a job array, %a at the end of an argument stands for the index, as in --seed %a.
#SBATCH --job-name=grpo
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --open-mode=append
set -euo pipefail

recipe=${1:?Give a recipe, and then any overrides.}
# An exclusive job holds all of a node's GPUs, however few it asked for. A request may start with a type, as in a100:4.
gpus=${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:?Submit this with sbatch, and ask for GPUs.}}
gpus=${gpus##*:}
if [[ $(scontrol show job "$SLURM_JOB_ID") =~ TresPerNode=[^\ ]*gpu[^\ ]*,[^\ ]*gpu ]]; then
    echo "error: Ask for GPUs with --gpus-per-node. This script's own request would override --gres." >&2
    exit 1
fi
overrides=("${@:2}")
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    overrides=("${overrides[@]/%\%a/$SLURM_ARRAY_TASK_ID}")
fi
names=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
mapfile -t nodes <<<"$names"
port=${RAY_PORT:-6379}
patience=${RAY_START_SECONDS:-300}

export RAY_ADDRESS=${nodes[0]}:$port
# Whoever reaches Ray's port can run code as you, so each job has its own token. srun passes it to every node.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT

start_ray() {
    # Slurm may set ROCR_VISIBLE_DEVICES beside CUDA_VISIBLE_DEVICES, which verl's workers refuse.
    srun --nodes=1 --ntasks=1 --nodelist="$1" --export=ALL --cpu-bind=none \
        env -u ROCR_VISIBLE_DEVICES -u RAY_ADDRESS ray start --block --num-gpus="$gpus" "${@:2}" &
    steps+=($!)
}

# verl counts the GPUs once, and stops if some have yet to join.
wait_for_gpus() {
    local deadline=$((SECONDS + patience))
    until [[ $(timeout 30 ray status 2>&1) == *"/$1.0 GPU"* ]]; do
        if ! kill -0 "${steps[0]}" 2>/dev/null || ((SECONDS >= deadline)); then
            echo "error: Ray did not come up with $1 GPUs. Its output is above." >&2
            exit 1
        fi
        sleep 1
    done
}

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false --disable-usage-stats
wait_for_gpus "$gpus"
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$RAY_ADDRESS"
done
wait_for_gpus $((${#nodes[@]} * gpus))

# The learner gets the nodes that a separate rollout, reward model or teacher leaves.
# Later arguments win, so yours can replace these.
grpo-plugins train "$recipe" --out "runs/slurm-$SLURM_JOB_ID" \
    trainer.nnodes="\${grpo_nodes_left:${#nodes[@]},$gpus}" trainer.n_gpus_per_node="$gpus" "${overrides[@]}"
