#!/usr/bin/env bash
# stop.sh [--dir DIR]: stop the nodes that start.sh started. The cluster knows their hosts.
exec matrix down "$@"
