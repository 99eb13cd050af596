# Stores /srv/cluster: the jobs that the archive of every format has.
export MATRIX_DIR=/srv/cluster
cd /

matrix up --local-nodes 3 --cores 4 --mem 4G  # A core for each task of `halfway`.
matrix run --quiet --name finished 'sleep 1; head -c {} /dev/zero' ::: 3 20000 >/dev/null
matrix run --quiet --name failed 'test -e "$MATRIX_DIR/go" && echo mended {}' ::: a || true
matrix run --quiet --name many 'echo {}' ::: {1..100} >/dev/null  # Enough to be stored deflated.
matrix submit --name halfway --order name \
    'until [ {#} -le 3 -o -e "$MATRIX_DIR/go" ]; do sleep 0.1; done; echo {} ${MATRIX_DIR##*/}' ::: {a..l}
matrix submit --name waiting --after-each halfway --ranks 3 'echo {} $MATRIX_RANK' ::: {1..12}
until [[ $(matrix tasks halfway --state succeeded | wc -l) == 4 ]]; do sleep 0.1; done
matrix down
