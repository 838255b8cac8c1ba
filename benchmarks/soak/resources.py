"""Memory and descriptors of the server's processes over time, and whether they stayed flat."""

import contextlib
import statistics
from collections import Counter
from dataclasses import dataclass

import psutil

TOTAL = "all processes"
_PARTS = 10
# A shorter run ends before every disturbance has filled its buffers once.
_JUDGED_FROM_SAMPLES = 100
_GROWTH_ALLOWED = 1.1


@dataclass(frozen=True)
class Measure:
    title: str
    # Growth below this is noise, however small the process.
    slack: float


MEMORY, DESCRIPTORS = Measure("Memory, MB", 8), Measure("Descriptors", 16)


class Resources:
    def __init__(self, supervisor_pid: int) -> None:
        self._supervisor = psutil.Process(supervisor_pid)
        self._samples: dict[Measure, list[Counter[str]]] = {MEMORY: [], DESCRIPTORS: []}
        # By role, every process that has had it.
        self.pids: dict[str, set[int]] = {}

    def sample(self, workers: dict[int, str]) -> None:
        """`workers` names the device of each main worker. Memory is the proportional set size, in which a
        page that several processes share counts once.
        """
        memory: Counter[str] = Counter()
        descriptors: Counter[str] = Counter()
        for each in (self._supervisor, *self._supervisor.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                role = self._role(each, workers)
                size, count = each.memory_full_info().pss // 10**6, each.num_fds()
                memory.update({role: size, TOTAL: size})
                descriptors.update({role: count, TOTAL: count})
                self.pids.setdefault(role, set()).add(each.pid)
        self._samples[MEMORY].append(memory)
        self._samples[DESCRIPTORS].append(descriptors)

    @property
    def is_judged(self) -> bool:
        return len(self._samples[MEMORY]) >= _JUDGED_FROM_SAMPLES

    def timeline(self, measure: Measure) -> dict[str, list[float]]:
        """By role, the median of each tenth of the run."""
        return {role: self._medians(measure, role, _PARTS) for role in (TOTAL, *sorted(self.pids))}

    def problems(self) -> list[str]:
        """The first fifth of the run is warm-up, so the last is compared with the second."""
        found = []
        for measure in self._samples if self.is_judged else ():
            # Sandboxes and spare workers come and go, so they are judged only as part of the total.
            for role in (TOTAL, *sorted(self.pids.keys() - {"others"})):
                _, early, _, _, late = self._medians(measure, role, 5)
                if late > max(_GROWTH_ALLOWED * early, early + measure.slack):
                    found.append(f"{measure.title} of {role} grew from {early:.0f} to {late:.0f}")
        return found

    def _medians(self, measure: Measure, role: str, parts: int) -> list[float]:
        values = [sample[role] for sample in self._samples[measure]]
        cuts = (
            values[len(values) * part // parts : len(values) * (part + 1) // parts] for part in range(parts)
        )
        return [statistics.median(cut) for cut in cuts if cut]

    def _role(self, process: psutil.Process, workers: dict[int, str]) -> str:
        if process == self._supervisor:
            return "supervisor"
        if process.pid in workers:
            return f"worker {workers[process.pid]}"
        return "followers" if "opserve-http" in process.cmdline() else "others"
