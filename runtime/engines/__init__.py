"""Opens and runs models. No other part imports or touches an inference library.

A worker uses `Engine`, from `opening.open_engine`. A sandbox uses `Session` to look at a file.
"""
