# Stores /srv/site/.matrix: a policy that has had an allocation, and a job that waits for the next.
mkdir /srv/site
cd /srv/site

matrix alloc add slurm --name short --time 10m --max-nodes 1 --idle 1s --budget 5h \
    --setup 'touch set-up' -- --partition all --ntasks 1
matrix run --name done 'echo ran in $SLURM_JOB_PARTITION'
until [[ -z $(squeue --noheader) ]]; do sleep 0.1; done
matrix alloc pause short
matrix submit --name queued 'echo {} ran in $SLURM_JOB_PARTITION' ::: a b
rm set-up
