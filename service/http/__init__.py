"""HTTP: a fast path for ordinary inference requests, and FastAPI for all others."""
