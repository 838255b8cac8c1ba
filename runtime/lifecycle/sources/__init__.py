"""Sources say which versions should be served, and bring their files to the registry."""
