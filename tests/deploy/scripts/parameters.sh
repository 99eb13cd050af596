#!/bin/bash -l
# A grid of rates and depths, of which three points are run again.
#SBATCH -J "grid search"
#SBATCH -a 0,2,5
#SBATCH -t 2 -n 1
#SBATCH -o logs/%x-%A_%a.out
##SBATCH --mem=1T
#SBATCH --export=ALL,SEED=17

set -euo pipefail
RATES=(0.1 0.01 0.001)
DEPTHS=(2 4)
rate=${RATES[$((SLURM_ARRAY_TASK_ID % ${#RATES[@]}))]}
depth=${DEPTHS[$((SLURM_ARRAY_TASK_ID / ${#RATES[@]}))]}
#SBATCH --array=0-99
srun awk -v r="$rate" -v d="$depth" -v s="$SEED" 'BEGIN {print r * d * s}' > "score_${rate}_$depth"
echo "$SLURM_JOB_NAME: rate $rate, depth $depth"
../variables > "variables_$SLURM_ARRAY_TASK_ID.txt"
