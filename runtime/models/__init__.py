"""Model files, their store, and the registry of what is served."""
