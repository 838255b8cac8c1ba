"""Runs in the supervisor: loads, publishes and retires versions, and keeps the workers alive."""
