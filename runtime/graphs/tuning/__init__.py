"""Makes candidate builds of a version, and compares and times them. Each file in `kinds/` is one kind."""
