"""A static proof that a model's rows cannot influence each other.

The graph is run on facts instead of values (`facts`), with symbolic sizes (`sizes`), under a guess at
where the inputs' batch axes are (`hypotheses`). Each op has a rule (`rules`) that says which axes it
treats apart. The same walk, following the length instead of the rows, checks padding (`padding`),
for which it also bounds every value (`bounds`).
Neither the names of dimensions nor the declared shapes of inner tensors count as evidence.
"""

from opserve.runtime.graphs.proof.verdict import prove

__all__ = ["prove"]
