"""This node's own cores: who gets them next, and the orders to its launchers."""
