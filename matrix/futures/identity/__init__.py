"""Tells whether two calls, made by different runs of a script, are the same call.

encoder.py turns a value into canonical bytes, in which the user's functions, classes and globals
are links. definitions.py says what each link stands for, graph.py follows the links and keeps the
answer while its guards hold, and calls.py is the interface.
"""
