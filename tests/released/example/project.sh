# Stores /srv/project/.matrix: what format 2 has added. A file named `go` lets its work finish.
cd /srv/project
await() { until "$@"; do sleep 0.1; done; }
has() { [[ $(matrix status --json "$1") == *"\"$2\": $3"[,\}]* ]]; }
GATE='until [ -e go ]; do sleep 0.1; done'

matrix up --local-nodes 3 --cores 16 --mem 8G --gpus 1

# Stamps, and a chunk of several specs.
matrix run --name pipeline --resume --workflow pipeline.toml

# An attempt that failed, and a retry with other limits.
matrix run --name retried --retries 1 'echo attempt $MATRIX_ATTEMPT; test -e mended' || true
touch mended
matrix retry retried --mem 200M
matrix wait retried

# History at two widths.
for cpus in 1 2; do
    matrix run --name "width$cpus" --kind solve --cpus $cpus --feature size={} \
        'sleep $(({} / MATRIX_CPUS))' ::: 2 2 4
done

# A window that has closed.
matrix run --name window --fill 3s --grace 1s -j 1 "[ {} = 1 ] || $GATE; echo {}" ::: 1 2 3 || true
await has window held true

# A failover.
kill -KILL $(matrix nodes --json | sed -En '/"n[12]"/s/.*"pid": ([0-9]+).*/\1/p')
matrix run --name survivor echo survived

# Overrides, of a job with estimates, a range of widths and predicted memory.
matrix submit --name gate "$GATE"
matrix submit --name sized --after gate --kind solve --cpus 1-2 --mem auto --feature size={} \
    'echo {}' ::: 2 4
matrix submit --name held --after gate 'mkdir alone && echo {} && rmdir alone' ::: a b c
matrix update held -j 1 --priority 7 --mem 300M --timeout 1h
matrix hold held

# A batch script, a share of a GPU, and the submitter's umask and limits.
matrix submit --after gate --script array.sh word
(umask 027; ulimit -Sn 500; matrix submit --name shared --after gate --gpus 0.25 \
    'echo $MATRIX_GPU_SHARE $(umask) $(ulimit -Sn)')

# An adoption, and attempts that `matrix down` cuts off.
matrix submit --name first "echo {} began; $GATE" ::: x
await has first running 1
matrix submit --name adopter --resume "echo {} began; $GATE" ::: x y

# A durable job, with value files, blobs, children, a failure, and calls that are left.
python sweep.py leave
await has sweep running 1
matrix down
