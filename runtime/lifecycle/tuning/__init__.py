"""Finds the fastest build of each version on each device, puts it into service, and withdraws it again."""
