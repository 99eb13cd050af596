"""Whole campaigns in virtual time: a batch system, policies, and clusters that come and go."""
