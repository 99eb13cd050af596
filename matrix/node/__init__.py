"""One node, as a state machine: events go in, and one Output comes out of each turn.

Start at node.py. Each class here is given the others that it uses, and only its own methods assign
its fields.
"""
