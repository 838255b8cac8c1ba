"""Model files under a PATH that are not served. Each is named in the index, and once in the log."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opserve.runtime.core import names
from opserve.runtime.lifecycle.sources.watching import WatchedModel
from opserve.runtime.triton import repository
from opserve.runtime.triton.repository import Contents
from opserve.runtime.triton.survey import Survey

log = logging.getLogger(__name__)

MAX_NOTICES = 1000
_ENTRIES_AT_START, _ENTRIES_PER_POLL = 20_000, 1000
_ALMOST_A_VERSION = re.compile(r"(?:v|ver|version)?[-_ ]?([0-9]{1,18})", re.IGNORECASE)
_OWN_PATH = "give the file as a PATH of its own"


class Notice(NamedTuple):
    # The path is relative to its PATH, since clients are not told where the server keeps its files.
    file: str
    reason: str


class Unserved:
    """Both methods block, and are called by one thread at a time."""

    def __init__(self, paths: Sequence[Path], skipped: Path) -> None:
        # By the file's whole path. The dictionary is replaced and never changed, so any thread may read it.
        self.notices: dict[str, Notice] = {}
        self._survey = Survey(paths, skipped)

    def look(self, at_start: bool) -> None:
        """Call this before looking for models, so that a new model is never taken for a stray file."""
        self._survey.advance(_ENTRIES_AT_START if at_start else _ENTRIES_PER_POLL)

    def explain(self, places: Mapping[str, list[str]], watched: Mapping[str, WatchedModel]) -> None:
        """`places` has, by model name, every file or folder that would be served under that name."""
        claims = {place: name for name, found in places.items() for place in found}
        served = {file for model in watched.values() for file in model.model_files}
        # A link to a served file, or the file behind a served link, is served too.
        contents = {
            each[1:] for one in watched.values() for each in one.loaded_stamp or () if each.path in served
        }
        notices: dict[str, Notice] = {}
        for file, root in self._survey.found.items():
            if file in served:
                continue
            stamp = repository.file_stamp(file)
            if stamp[1:] in contents if stamp else not os.path.lexists(file):
                continue
            if len(notices) == MAX_NOTICES:
                notices["..."] = Notice(
                    "...", "more files are not served than are listed; use a narrower PATH"
                )
                break
            if notice := self._notice(file, root, claims, watched):
                notices[file] = notice
        for file, notice in notices.items():
            if self.notices.get(file) != notice:
                log.warning("not serving %r: %s", file, notice.reason)
        self.notices = notices

    def _notice(
        self, file: str, root: Path, claims: Mapping[str, str], watched: Mapping[str, WatchedModel]
    ) -> Notice | None:
        place = file
        while place not in claims and len(place) > len(str(root)):
            place = os.path.dirname(place)
        name, shown = claims.get(place), file.removeprefix(str(root)).lstrip("/") or root.name
        model = watched.get(name or "")
        if os.path.isdir(file):
            reason = "the server's user may not read this folder; change its permissions"
        elif "/." in f"/{shown}":
            reason = f"names that begin with a dot are passed over; rename it, or {_OWN_PATH}"
        elif name is None:
            reason = (
                "it lies where no model is looked for; move it to NAME.onnx or NAME/1/model.onnx at the top "
                f"of the PATH, or {_OWN_PATH}"
            )
        elif not names.is_printable(name):
            reason = "its name cannot be printed; rename it"
        elif model is None or str(model.path) != place:
            reason = f"its name is taken by another model called '{name}'; rename one of them"
        elif model.contents and model.is_up_to_date:
            reason = _reason_within(Path(file).relative_to(place), model.path, model.contents)
        else:
            # The model is about to load, or its own entry in the index says why it cannot.
            return self.notices.get(file)
        return Notice(_as_text(shown), _as_text(reason))


def _reason_within(file: Path, folder: Path, contents: Contents) -> str:
    """Why a file in a model's folder is none of its versions. `file` is relative to `folder`."""
    top = file.parts[0]
    if contents.steps:
        return f"the config describes an ensemble, which has no model file; {_OWN_PATH}"
    if repository.is_version_name(top):
        if int(top) not in contents.versions:
            return (
                f"the config's version_policy, by default the newest alone, leaves version {top} out; "
                "to serve every version, write 'version_policy { all {} }'"
            )
        chosen = contents.versions[int(top)]
    elif almost := _ALMOST_A_VERSION.fullmatch(top):
        return (
            f"the folder '{top}' is no version, which is a number without letters or leading zeros; "
            f"rename it to a free one, such as '{int(almost[1])}'"
        )
    else:
        chosen = contents.versions[max(contents.versions)]
        if chosen and repository.is_version_name(chosen.relative_to(folder).parts[0]):
            return f"it lies outside the model's version folders; move it into a new one, or {_OWN_PATH}"
    assert chosen
    state = "" if os.path.isfile(chosen) else ", which is missing"
    return (
        f"a version is served from one file, here '{chosen.relative_to(folder)}'{state}; "
        f"rename this file to that, or {_OWN_PATH}"
    )


def _as_text(name: str) -> str:
    """A file's name need not be UTF-8, but a reply must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
