"""Shows how the engine runs a model: the tasks of its optimised graph, and the time that each takes."""
