"""Which requests share a run, and how their rows are joined and parted."""
