"""Reads, inspects and rewrites ONNX files. Runs in sandboxes only; `calls` lists what a sandbox can do.

basics/     reading, writing, walking and extending a graph
proof/      whether a model's rows are independent, so that requests may be merged
fitting/    rewrites that a device needs in order to answer correctly
variants/   rewrites that a user asks for: adapting, new weights, quantizing
trials.py   runs a model on generated inputs or an example
reading/    from a user's files to the facts about their model
plans/      how the engine runs a model
"""
