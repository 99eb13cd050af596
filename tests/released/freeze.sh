#!/usr/bin/env bash
# Writes format-N.tar.gz: a stopped cluster directory with work left, as this version stores it.
# Run it once for each new format, with `matrix` on the PATH. Never rewrite an earlier archive.
# Format 2 needs a Python without plyvel, so that the stores are SQLite.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
if [[ ${1:-} != inside ]]; then
    # Records keep the host's name and the submitter's environment, so it gets plain ones.
    exec unshare --map-root-user --uts "$0" inside
fi
hostname example
program=$(command -v matrix)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
matrix() { env -i PATH=/usr/bin:/bin "$program" --dir "$scratch/cluster" "$@"; }
cd /

matrix up --local-nodes 3 --cores 2
matrix run --quiet --name finished 'sleep 1; head -c {} /dev/zero' ::: 3 20000 >/dev/null
matrix run --quiet --name failed 'test -e "$MATRIX_DIR/go" && echo mended {}' ::: a || true
matrix run --quiet --name many 'echo {}' ::: {1..100} >/dev/null  # Enough to be stored deflated.
matrix submit --name halfway --order name \
    'until [ {#} -le 3 -o -e "$MATRIX_DIR/go" ]; do sleep 0.1; done; echo {} ${MATRIX_DIR##*/}' ::: {a..l}
matrix submit --name waiting --after-each halfway --ranks 3 'echo {} $MATRIX_RANK' ::: {1..12}
until [[ $(matrix tasks halfway --state succeeded | wc -l) == 4 ]]; do sleep 0.1; done
matrix down

cd "$scratch"
# A new key is made on the next start. Logs and beats describe this machine.
find cluster \( -name key -o -name '*.log' -path '*/epochs/*' ! -path '*/n?/*' -o -name '*.beat' \
    -o -name 'LOG*' -o -name reserve \) -delete
rm -r cluster/events
sed -i "s|$scratch||" cluster/epochs/*/settings.json
tar --owner=0 --group=0 --numeric-owner -czf "$here/format-$(cat cluster/format).tar.gz" cluster
