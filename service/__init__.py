"""The server: transports, metrics and the command line around the runtime."""
