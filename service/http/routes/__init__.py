"""The routes, a module for each concern. Each says which key it needs."""
