"""Runs in a device's worker process: its queue, its open models and its runs."""
