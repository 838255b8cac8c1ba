"""State, on a real streaming model: Silero VAD against the wrapper that its own package ships."""

import os
import subprocess
import sys
import wave

import numpy as np
import pytest

from benchmarks import assets
from tests.harness import together

pytestmark = pytest.mark.slow

STREAMS, CHUNKS, CHUNK, CONTEXT = 50, 40, 512, 64

# The wrapper's module imports torchaudio, which only its file readers use.
WRAPPER = """
import runpy, sys, types, numpy, torch
sys.modules["torchaudio"] = types.ModuleType("torchaudio")
source, model, streams = sys.argv[1:]
vad, results = runpy.run_path(source)["OnnxWrapper"](model, force_onnx_cpu=True), []
for stream in numpy.load(streams):
    vad.reset_states()
    results.append([vad(torch.from_numpy(chunk), 16000).item() for chunk in stream])
numpy.save(streams, results)
"""


def speech():
    """Stretches of the telephone conversation that the pyannote.audio package ships."""
    with wave.open(
        str(assets.package_file("pyannote.audio==3.3.2", "pyannote/audio/sample/sample.wav"))
    ) as file:
        assert (file.getframerate(), file.getnchannels()) == (16000, 1)
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 32768
    starts = np.linspace(0, len(samples) - CHUNKS * CHUNK, STREAMS).astype(int)
    return np.stack([samples[start : start + CHUNKS * CHUNK].reshape(CHUNKS, CHUNK) for start in starts])


def by_the_wrapper(streams, folder):
    def install(target):
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--no-compile",
                "--target",
                target,
                "torch==2.13.0",
            ],
            check=True,
        )

    np.save(file := folder / "streams.npy", streams)
    source = assets.package_file("silero-vad==6.0.0", "silero_vad/utils_vad.py")
    environment = os.environ | {"PYTHONPATH": str(assets.cached("torch", install))}
    subprocess.run(
        [sys.executable, "-c", WRAPPER, source, assets.silero_vad(), file], check=True, env=environment
    )
    return np.load(file)


@pytest.mark.timeout(900)
def test_fifty_interleaved_streams_match_the_packages_wrapper(server, tmp_path):
    server.upload("vad", assets.silero_vad())
    server.put("/v2/models/vad/state", json={"state": [{"input": "state", "output": "stateN"}]})
    streams = speech()

    def listen(index):
        context, heard = np.zeros(CONTEXT, np.float32), []
        for turn, chunk in enumerate(streams[index]):
            inputs = {"input": np.concatenate([context, chunk])[None], "sr": np.int64(16000)}
            parameters = {
                "sequence_id": index + 1,
                "sequence_start": turn == 0,
                "sequence_end": turn == CHUNKS - 1,
            }
            heard.append(server.infer("vad", inputs, parameters=parameters)["output"].item())
            context = chunk[-CONTEXT:]
        return heard

    served = np.array(together(listen, range(STREAMS)))
    np.testing.assert_allclose(served, by_the_wrapper(streams, tmp_path), atol=1e-5)
    assert (served > 0.9).mean() > 0.3 and (served < 0.1).mean() > 0.1
    assert server.post("/v2/models/vad/profile").json()["runs"]
