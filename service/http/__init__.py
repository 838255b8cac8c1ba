"""HTTP: a short way for ordinary inference requests, and FastAPI for everything."""
