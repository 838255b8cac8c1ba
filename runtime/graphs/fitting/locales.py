"""Gives `StringNormalizer` a locale that every host has. By default the op needs en_US, which many lack."""

import re

from onnx import ModelProto, helper

from opserve.runtime.graphs.basics.constants import op_of
from opserve.runtime.graphs.basics.functions import inline_if_they_use
from opserve.runtime.graphs.basics.walk import all_nodes

# The C library always has this locale, and it changes the case of letters as nearly all others do.
_PORTABLE = "C.UTF-8"
# These locales are kept: C changes only ASCII letters, and Turkic languages pair I with a dotless i.
_OWN_CASE_RULES = re.compile(rb"C|POSIX|(tr|az|crh|ku|tt)([-_.@].*)?")


def use_portable_locale(model: ModelProto) -> bool:
    """Returns whether the model changed."""
    inline_if_they_use(model, ["StringNormalizer"])
    changed = False
    for node in all_nodes(model):
        if op_of(node) != "StringNormalizer":
            continue
        locale = next((each for each in node.attribute if each.name == "locale"), None)
        if locale is None:
            node.attribute.append(helper.make_attribute("locale", _PORTABLE))
        elif locale.s == _PORTABLE.encode() or _OWN_CASE_RULES.fullmatch(locale.s):
            continue
        else:
            locale.s = _PORTABLE.encode()
        changed = True
    return changed
