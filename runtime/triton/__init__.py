"""Triton's model repositories and `config.pbtxt`."""
