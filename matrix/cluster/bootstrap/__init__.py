"""Starts a cluster: a new epoch, its stores, and a daemon on each node.

The process that does so is the *starter*. It calls `new_epoch.begin_epoch` and then
`start.start_daemons`.
"""
