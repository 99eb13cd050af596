#!/bin/bash
#SBATCH --job-name array --array 1-3:2%1 --cpus-per-task 2 --mem 100M --output array-%2a.out
echo "$1 $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT, $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE"
