"""Tells whether two calls, made by different runs of a script, are the same call.

calls.py is the interface. encoder.py turns a value into canonical bytes, by the rule that rules.py
gives for its class. In those bytes the user's functions, classes, globals and modules are links.
definitions.py and imports.py say what each link stands for, and graph.py follows the links and
keeps the answer while its guards hold.
"""
