"""python -m benchmarks.soak: prints Markdown tables; the first faults go to standard error as they happen.

The exit status is 1 after a wrong answer, an unanswered request or an innocent failure, or if memory or
descriptors have grown.
"""

import argparse
import sys
from pathlib import Path

import uvloop

from benchmarks import processes
from benchmarks.compare import markdown
from benchmarks.soak.calls import OUTCOMES
from benchmarks.soak.cases import MEMORY_BUDGET, VICTIM
from benchmarks.soak.resources import DESCRIPTORS, MEMORY
from benchmarks.soak.scenario import Soak

_SERVER_OPTIONS = {
    "--devices": f"cpu:0,{VICTIM}",
    "--http-workers": 2,
    "--max-queue-rows": 512,
    "--max-queue-bytes": "64MB",
    "--memory-budget": MEMORY_BUDGET,
}


def report(soak: Soak) -> None:
    tally = soak.tally
    rows = (
        [kind, *(f"{counts[each]:,}" for each in OUTCOMES), f"{tally.slowest_seconds[kind]:.1f}"]
        for kind, counts in sorted(tally.counts.items())
    )
    print(markdown(["Traffic", *map(str.capitalize, OUTCOMES), "Slowest, s"], rows), end="\n\n")
    for measure in (MEMORY, DESCRIPTORS):
        timeline = soak.resources.timeline(measure)
        parts = max(map(len, timeline.values()))
        header = [measure.title, *(f"{(part + 1) / parts:.0%}" for part in range(parts))]
        rows = ([role, *(f"{value:.0f}" for value in values)] for role, values in timeline.items())
        print(markdown(header, rows), end="\n\n")
    print("; ".join(f"{event}: {count:,}" for event, count in sorted(soak.events.items())))
    if not soak.resources.is_judged:
        print("The run was too short to judge memory and descriptors; that takes about 3 minutes.")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="(default: 15)")
    parser.add_argument("--log", type=Path, metavar="FILE", help="keep the server's log here")
    options = parser.parse_args()
    arguments = [word for option in _SERVER_OPTIONS.items() for word in option]
    with processes.opserve(*arguments, grpc=True, log_path=options.log) as server:
        soak = Soak(server)
        uvloop.run(soak.run(60 * max(0.1, options.minutes)))
    report(soak)
    problems = soak.problems()
    print("\n".join(f"FAILED: {each}" for each in problems) or "PASSED")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
