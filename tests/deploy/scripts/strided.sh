#!/usr/bin/env bash
#SBATCH --array=10-39:10%2
#SBATCH --ntasks=2 --nodes=1
#SBATCH --gpus-per-task=1
#SBATCH --time=2
#SBATCH -o logs/%u_%A_%a.out
#SBATCH -e logs/%u_%A_%a.err

first=$SLURM_ARRAY_TASK_ID
last=$((first + SLURM_ARRAY_TASK_STEP - 1))
for ((frame = first; frame <= last; frame++)); do
    echo "$((frame * frame))"
done > "frames_$first-$last"
echo "chunk $(((first - SLURM_ARRAY_TASK_MIN) / SLURM_ARRAY_TASK_STEP + 1)) of $SLURM_ARRAY_TASK_COUNT"
echo "the script has $(tr , ' ' <<< "$CUDA_VISIBLE_DEVICES" | wc -w) GPUs" >&2
srun sh -c 'echo "rank $SLURM_PROCID has $(echo "$CUDA_VISIBLE_DEVICES" | tr , " " | wc -w) GPU"' | sort
../variables > "variables_$first.txt"
