"""Per-op timings, the execution plan and its picture."""
