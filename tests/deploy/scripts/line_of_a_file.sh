#!/bin/bash
#SBATCH --job-name=count-words     # shown by squeue
#SBATCH --partition=all
#SBATCH --array=1-3
#SBATCH --time=00:02:00
#SBATCH --mem=200M
#SBATCH --mail-type=NONE

sample=$(sed -n "${SLURM_ARRAY_TASK_ID}p" "$1")
echo "element $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_JOB_ID reads $sample"
echo "a warning, which joins the output" >&2
wc -w <<< "$sample" > "words_$SLURM_ARRAY_TASK_ID.txt"
printf '<%s>\n' "${@:2}"
../variables > "variables_$SLURM_ARRAY_TASK_ID.txt"
