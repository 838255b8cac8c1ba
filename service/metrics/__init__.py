"""Counting in every HTTP process, and the exposition of the totals."""
