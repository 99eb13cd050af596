#!/usr/bin/env bash
# start.sh HOSTFILE [OPTION...]: one node on each host, over ssh. Options go to `matrix up`.
set -eu
hostfile=${1:?usage: start.sh HOSTFILE [OPTION...]}
[[ $hostfile == */* ]] || hostfile=./$hostfile # A misspelt file is not a host.
exec matrix up --hosts "$hostfile" "${@:2}"
