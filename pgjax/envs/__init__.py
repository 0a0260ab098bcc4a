"""Environments: the protocol, finite MDPs, LQR, and one module for each outside format."""
