"""Model names: which texts may be one, and which spellings are the same name.

Unicode can write `é` as one character or as two, and macOS often writes two. A model keeps the spelling that
it has in a PATH or in the store, and answers to every equivalent one. A new upload gets the composed one.
"""

import re
import unicodedata
from collections.abc import Collection

from opserve.runtime.core.errors import InvalidError

_MAX_BYTES = 200
_NAME = re.compile(r"[^\W_][\w.+() -]*(?<! )")
# The zero-width non-joiner and joiner, which are part of Persian and Indic spelling.
_JOINERS = "\u200c\u200d"


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def spelled(name: str, known: Collection[str]) -> str:
    """Returns `name` as it is spelled among the `known` names, or composed if it is none of them."""
    if name.isascii() or name in known or len(name) > 4 * _MAX_BYTES:
        return name
    wanted = composed(name)
    if wanted in known:
        return wanted
    # The names are copied, since a thread may ask while the event loop adds a name.
    return next((each for each in tuple(known) if composed(each) == wanted), wanted)


def is_printable(name: str) -> bool:
    return all(each.isprintable() or each in _JOINERS for each in name)


def check(name: str) -> None:
    """Raises unless an upload may have this name."""
    if len(name.encode(errors="replace")) > _MAX_BYTES or name == "stats" or not _NAME.fullmatch(_bare(name)):
        raise InvalidError(
            f"'{name[:256]}' cannot name a model: begin with a letter or digit, go on with those, spaces "
            f"or . _ - + ( ), use at most {_MAX_BYTES} bytes, and avoid 'stats'"
        )


def from_text(text: str) -> str:
    """Makes a valid name from any text, such as a file's name."""
    kept = (each if _is_mark(each) else re.sub(r"[^\w .+()-]", "_", each) for each in composed(text))
    return re.sub(r"^[\W_]+", "", "".join(kept)).rstrip() or "model"


def _is_mark(character: str) -> bool:
    """Whether it is an accent, vowel sign or joiner. These belong to a letter, but `\\w` leaves them out."""
    return unicodedata.category(character).startswith("M") or character in _JOINERS


def _bare(name: str) -> str:
    return name[:1] + "".join(each for each in name[1:] if not _is_mark(each))
