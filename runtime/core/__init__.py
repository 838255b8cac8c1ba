"""The types and small utilities that every process shares."""
