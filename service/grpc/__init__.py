"""gRPC: the same dataplane, behind Triton's service definition."""
