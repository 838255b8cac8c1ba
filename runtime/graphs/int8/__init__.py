"""Rewrites a model to compute in INT8, with static scales or with a scale for each row."""
