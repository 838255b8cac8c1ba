"""python -m benchmarks: prints Markdown tables; progress goes to standard error.

Needs the `test` and `exports` extras and wrk; the gRPC workloads need h2load (Debian: nghttp2-client).
The exit status is 1 if opserve gave a wrong answer or failed a request.
"""

import argparse
import os
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import TypeVar

from benchmarks import raw_inputs, tolerance
from benchmarks.compare import PEER, Plan, compare, is_clean, markdown, number, table
from benchmarks.contenders import Cores, at_url, export, on_engine, on_opserve, on_triton
from benchmarks.features import FEATURES
from benchmarks.operations import OPERATIONS, SERVING
from benchmarks.workloads import CORE, WIDE

SUITES = {
    "core": CORE,
    "wide": WIDE,
    "tolerance": tolerance.WORKLOADS,
    "unseen": tolerance.UNSEEN,
    "embeddings": raw_inputs.EMBEDDINGS,
    "pictures": raw_inputs.PICTURES,
    "features": FEATURES,
    "operations": OPERATIONS,
}
Entry = TypeVar("Entry")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name}: {' '.join(suite)}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", help="run only these, from any suite")
    add("--suite", action="append", choices=SUITES, help="may be repeated (default: core)")
    add("--seconds", type=int, default=4, help="of one run (default: 4)")
    add("--rounds", type=int, default=3, help="runs of each contender; medians are reported (default: 3)")
    add("--long-seconds", type=int, default=190, help="of the one run of profiling-* (default: 190)")
    add("--all-cores", action="store_true", help="server and load share every core, instead of one each")
    add("--url", action="append", default=[], metavar="NAME=URL", help="also measure this running server")
    add("--skip", action="append", default=[], choices=[PEER.lower(), "engine"], help="leave this one out")
    add("--export", type=Path, metavar="DIR", help="only write the models that a --url server must serve")
    options = parser.parse_args()
    if unknown := set(options.workloads).difference(*SUITES.values()):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if not all("=" in url for url in options.url):
        parser.error("--url takes NAME=URL")
    if not shutil.which("wrk"):
        parser.error("wrk is not installed")
    if not options.workloads:
        options.workloads = [name for suite in options.suite or ["core"] for name in SUITES[suite]]
    return options


def chosen(suite: Mapping[str, Entry], options: argparse.Namespace) -> Iterator[tuple[str, Entry]]:
    for name, entry in suite.items():
        if name in options.workloads:
            print(name, file=sys.stderr)
            yield name, entry


def against_peers(suite: str, options: argparse.Namespace, plan: Plan) -> bool:
    contenders = {"opserve": on_opserve, PEER: on_triton} | ({"engine": on_engine} if suite == "core" else {})
    contenders = {name: one for name, one in contenders.items() if name.lower() not in options.skip}
    contenders |= {name: partial(at_url, url) for name, _, url in (u.partition("=") for u in options.url)}
    rows = {}
    for label, workload in chosen(SUITES[suite], options):
        able = {name: one for name, one in contenders.items() if name != PEER or workload.target}
        rows[label] = workload, compare(workload, able, plan)
    if rows:
        print(table(list(contenders), rows), end="\n\n", flush=True)
    return all(is_clean(outcomes["opserve"]) for _, outcomes in rows.values())


def features(options: argparse.Namespace, plan: Plan) -> bool:
    clean = True
    for label, feature in chosen(FEATURES, options):
        own_plan = replace(plan, seconds=options.long_seconds, rounds=1) if feature.is_long else plan
        outcomes = compare(feature.workload, feature.contenders, own_plan)
        print(table(list(feature.contenders), {label: (feature.workload, outcomes)}), end="\n\n", flush=True)
        clean &= all(map(is_clean, outcomes.values()))
    return clean


def operations(options: argparse.Namespace, plan: Plan) -> None:
    names = [name for name in SERVING if name.lower() not in options.skip]
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _, operation in chosen(OPERATIONS, options):
        for name in names * plan.rounds:
            for label, value in operation(name, plan.cores).items():
                samples[label][name].append(value)
    if samples:
        lines = ([label, *(number(median(row[name])) for name in names)] for label, row in samples.items())
        print(markdown(["Operation", *names], lines))


def main() -> int:
    options = parse_options()
    if options.export:
        for _, workload in chosen(CORE | WIDE, options):
            export(workload, options.export)
        return 0
    usable = sorted(os.sched_getaffinity(0))
    cores = Cores(usable, usable) if options.all_cores else Cores(usable[:1], usable[-1:])
    plan = Plan(cores, options.seconds, options.rounds)
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    print(
        f"{processor[0]}; server on cores {cores.server}, load on {cores.load}; "
        f"onnxruntime {version('onnxruntime')}; medians of {plan.rounds} x {plan.seconds} s.\n"
    )
    clean = [
        against_peers("core", options, plan),
        against_peers("wide", options, plan),
        tolerance.against_triton(chosen(tolerance.WORKLOADS, options), plan),
        tolerance.against_the_original(chosen(tolerance.UNSEEN, options), plan),
        raw_inputs.against_infinity(chosen(raw_inputs.EMBEDDINGS, options), plan),
        raw_inputs.against_tensors(chosen(raw_inputs.PICTURES, options), plan),
        features(options, plan),
    ]
    operations(options, plan)
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
