"""`opserve install-gpu`. Both builds of onnxruntime own the same files, so the CPU build is removed first."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata, util

from opserve.runtime.core.errors import OpserveError
from opserve.service.cli import terminal

_CPU, _GPU = "onnxruntime", "onnxruntime-gpu"
_PACKAGES = [f"{_GPU}[cuda,cudnn]", "cuda-bindings"]
_CHECK = 'import onnxruntime; assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()'
_UNCHANGED, _REPEAT = "nothing was removed", "run 'opserve install-gpu' again once that is cured"


def install(dry_run: bool) -> None:
    # uv must keep its downloads in a cache between steps, even if the environment turns caching off.
    environment = {name: value for name, value in os.environ.items() if name != "UV_NO_CACHE"}
    with tempfile.TemporaryDirectory(prefix="opserve-gpu-") as folder:
        for step, command in _steps(folder).items():
            terminal.say(f"{step}: {shlex.join(command)}", "bold")
            if not dry_run and subprocess.run(command, env=environment).returncode:
                outlook = _UNCHANGED if step == "Download" else _REPEAT
                raise OpserveError(f"the step '{step}' failed, as shown above; {outlook}")
    terminal.say(
        "Nothing was changed."
        if dry_run
        else "The CUDA build is installed. 'opserve serve' now uses the GPUs that the driver shows."
    )


def _steps(folder: str) -> dict[str, list[str]]:
    if util.find_spec("pip"):
        pip = [sys.executable, "-m", "pip"]
        download = [*pip, "download", "--only-binary=:all:", "--dest", folder]
        remove, add = [*pip, "uninstall", "--yes"], [*pip, "install", "--no-warn-conflicts"]
        offline = ["--no-index", "--find-links", folder]
    elif uv := shutil.which("uv"):
        python, cache = ["--python", sys.executable], ["--cache-dir", f"{folder}/cache"]
        remove, add = [uv, "pip", "uninstall", *python], [uv, "pip", "install", *python]
        # uv has no download command, but installing elsewhere fills its cache.
        download, offline = [*add, *cache, "--target", f"{folder}/trial"], [*cache, "--offline"]
    else:
        raise OpserveError("this environment has no pip, and uv is not on PATH; run: python -m ensurepip")
    present = [name for name in (_CPU, _GPU) if any(metadata.distributions(name=name))]
    check = {"Check": [sys.executable, "-P", "-c", _CHECK]}
    if _CPU not in present and (not present or _is_whole()):
        return {"Install": [*add, *_PACKAGES], **check}
    # Removing the CPU build deletes files of an installed GPU build too, so both are removed.
    return {
        "Download": [*download, *_PACKAGES],
        "Remove": [*remove, *present],
        "Install": [*add, *offline, *_PACKAGES],
        **check,
    }


def _is_whole() -> bool:
    """Whether onnxruntime's files exist. Uninstalling the CPU build by hand deletes the GPU build's too."""
    found = util.find_spec(_CPU)
    return bool(found and found.origin)
