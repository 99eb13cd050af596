#!/bin/bash
#SBATCH --job-name=matrix
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=1:00:00
#SBATCH --no-kill
#SBATCH --open-mode=append
#
# Runs commands.txt, in as many allocations as it takes. Copy this file and edit it: options that
# are given to sbatch on its command line do not reach the next round.

rounds=20 # At most. A task that no allocation is long enough for would go round for ever.
round=${1:-1}

trap : TERM # Stay until the tasks have had their grace.
matrix run --file commands.txt --resume
status=$?

# scancel gives status 4 too, and must be the end of it.
if ((status == 4)) && [[ $(squeue -h -j "$SLURM_JOB_ID" -o %T) == RUNNING ]]; then
    if ((round < rounds)); then
        sbatch --dependency="afterany:$SLURM_JOB_ID" "$0" $((round + 1))
    else
        echo "tasks remain after $rounds rounds; not submitting another" >&2
    fi
fi
exit $status
