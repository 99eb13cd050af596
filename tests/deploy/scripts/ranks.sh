#!/bin/bash
#SBATCH --job-name=solve
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --mem=400
#SBATCH --time=2:00
#SBATCH --array=1-2
#SBATCH --output=solve_%a.out

set -eo pipefail
case=case_$SLURM_ARRAY_TASK_ID
mkdir "$case"
echo "$SLURM_NTASKS ranks on $(scontrol show hostnames "$SLURM_JOB_NODELIST" | sort -u | wc -l) nodes"
srun --mpi=pmix ../allreduce | grep size=
export SCRIPT_ID=$SLURM_JOB_ID
srun --label sh -c 'echo "node $SLURM_NODEID, own id: $((SLURM_JOB_ID == SCRIPT_ID))"' | sort
srun -N1 -n1 --jobid="$SLURM_JOB_ID" echo "one rank"
srun --output="$case/rank_%a_%t.txt" ../variables
srun -n 5 true 2> /dev/null || echo "five ranks are too many"
../variables > "$case/variables.txt"
