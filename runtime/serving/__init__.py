"""Runs in every HTTP process, for each request: from a model's name to its answer."""
