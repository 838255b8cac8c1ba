"""The description of one device, from which any process can open a model on it."""

import msgspec

CPU_PROVIDER = "CPUExecutionProvider"


class Device(msgspec.Struct, frozen=True):
    name: str = "cpu"
    provider: str = CPU_PROVIDER
    index: int = 0
    threads: int = 1
    # The cores that its worker is pinned to; empty for no pinning.
    cores: tuple[int, ...] = ()
    # The shared library of a plugin provider.
    library: str | None = None
    reduced_precision: bool = False
    # How NVIDIA's management library knows the card; its numbering ignores CUDA_VISIBLE_DEVICES.
    uuid: str | None = None

    def with_one_thread(self) -> "Device":
        return msgspec.structs.replace(self, threads=1)

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def is_accelerator(self) -> bool:
        return self.provider != CPU_PROVIDER

    @property
    def is_nvidia(self) -> bool:
        return self.kind in ("cuda", "tensorrt") and not self.library

    @property
    def timing(self) -> str:
        """What the profiler's node times are here: accelerators only launch a node's work."""
        return "launch" if self.is_accelerator else "compute"
