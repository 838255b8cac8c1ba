"""Devices and the worker process behind each one."""
