"""Rewrites that make a model give the same answers on this server's devices as anywhere else."""
