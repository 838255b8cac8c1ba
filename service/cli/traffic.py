"""`opserve traffic`: shows and changes which versions get a model's requests."""

import re
from contextlib import closing
from typing import Any

from opserve.runtime.core.errors import InvalidError
from opserve.service.cli import terminal
from opserve.service.cli.client import Address, Client, model_path

_PAIR = re.compile(r"v?(?P<version>\d{1,19})(?:\s*[=:]\s*(?P<amount>\d+\.?\d*|\.\d+)\s*(?P<percent>%?))?")
_FIGURES = {
    "error": "Error",
    "lowest_cosine": "Lowest cosine",
    "top1_agreement": "Top-1 agreement",
    "serving_run_ms": "Serving run, ms",
    "candidate_run_ms": "Shadow run, ms",
}


def show(address: Address, name: str, weights: str | None, shadow: str | None) -> None:
    change: dict[str, Any] = {}
    if weights is not None:
        parts = filter(str.strip, weights.split(","))
        change["weights"] = None if weights == "newest" else dict(_pair("--weights", each) for each in parts)
    if shadow is not None:
        keys = ("version", "share")
        change["shadow"] = (
            None if shadow == "off" else dict(zip(keys, _pair("--shadow", shadow), strict=True))
        )
    with closing(Client(address)) as client:
        path = f"{model_path(name)}/traffic"
        _print(client.json("PATCH", path, json=change) if change else client.json("GET", path))


def _pair(option: str, text: str) -> tuple[int, float]:
    if not (found := _PAIR.fullmatch(text.strip())):
        examples = "2, 1=9,2=1 or newest" if option == "--weights" else "3, 3=0.1 or off"
        raise InvalidError(f"{option} cannot take '{text}'; expected something like {examples}")
    return int(found["version"]), float(found["amount"] or 1) / (100 if found["percent"] else 1)


def _print(traffic: dict[str, Any]) -> None:
    weights, shares, shadow = traffic["weights"], traffic["shares"], traffic["shadow"]
    rule = "the newest version answers" if weights is None else "weights are set, so new versions are held"
    terminal.say(f"'{traffic['name']}': {rule}", "bold")
    terminal.table(
        [">Version", ">Weight", ">Share", "Differences from the default version"],
        (
            [
                version,
                f"{weights[version]:g}" if version in (weights or ()) else "",
                f"{shares.get(version, 0):.1%}",
                "; ".join(each["message"] for each in traffic["changes"].get(version, ())),
            ]
            for version in sorted({*shares, *traffic["changes"], *(weights or ())}, key=int)
        ),
    )
    if compared := traffic["comparison"]:
        terminal.say(
            f"Version {shadow['version']} shadows {100 * shadow['share']:g}% of the requests", "bold"
        )
        counts = ("requests", "failures", "dropped")
        measured = [field for field in _FIGURES if compared[field] is not None]
        terminal.table(
            [*(f">{field.title()}" for field in counts), *(f">{_FIGURES[field]}" for field in measured)],
            [
                [
                    *(str(compared[field]) for field in counts),
                    *(f"{compared[field]:.4g}" for field in measured),
                ]
            ],
        )
