#!/bin/sh
#SBATCH --nodes=1 --ntasks=1 --cpus-per-task=2
#SBATCH --mem-per-cpu 100
#SBATCH --time=0-0:2
#SBATCH --array=1-3
#SBATCH --chdir=logs
#SBATCH --output=scratch.%a.log
#SBATCH --open-mode=append

set -e
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
scratch=$SLURM_SUBMIT_DIR/../scratch/$SLURM_JOB_ID
mkdir "$scratch"  # It is never removed, so this fails if two elements have one id.
cp "$SLURM_SUBMIT_DIR/samples.txt" "$scratch"
echo "started in ${PWD##*/} with $OMP_NUM_THREADS threads"
cd "$scratch"
head -n "$SLURM_ARRAY_TASK_ID" samples.txt | sort -r --parallel="$OMP_NUM_THREADS" > sorted
cp sorted "$SLURM_SUBMIT_DIR/sorted_$SLURM_ARRAY_TASK_ID"
cd "$SLURM_SUBMIT_DIR"
../variables > "variables_$SLURM_ARRAY_TASK_ID.txt"
