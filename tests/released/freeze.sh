#!/usr/bin/env bash
# Freezes the present format: its cluster directories, its records and messages, and the public
# names. Run it as root, with Slurm installed, and with a `python` that has plyvel. Repeat it as
# often as you like until the format is released, and never after that.
set -euo pipefail
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
format=$(python -c 'from matrix.daemon.epoch import FORMAT; print(FORMAT)')

python -m tests.released.names >"$scratch/names-$format.txt"
python -m tests.released.records >"$scratch/format-$format.txt"
python -m tests.released.directories "$scratch/format-$format.tar.gz"
mv -v "$scratch"/* tests/released
