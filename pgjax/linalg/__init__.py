"""Solving x = b + M x for a non-negative M. Nothing here knows of MDPs."""
