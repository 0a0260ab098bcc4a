"""Rollouts, per-seed gradients, and their division into chunks and over devices."""
