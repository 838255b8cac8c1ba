"""Recognises a file by its bytes, mainly to tell users what they sent when it is not a model."""

import mmap
from pathlib import Path

from opserve.runtime.core.errors import InvalidError

_EXPORT = "export it to ONNX first"
PYTORCH = "a PyTorch checkpoint, not an ONNX model; export it with torch.onnx.export"

# The key that every reference to external data holds, as protobuf writes it.
_LOCATION_KEY = b"\x0a\x08location"
# Each entry is an offset, the bytes found there, and what such a file is. The first match decides.
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model itself; fetch it with 'git lfs pull'"),
    # A safetensors file begins with a length, which can look like any other signature.
    (5, b'\0\0\0{"', f"a safetensors file, which holds weights but no graph; {_EXPORT}"),
    (0, b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", PYTORCH),
    *(
        (0, bytes([0x80, protocol]), f"a Python pickle (PyTorch or scikit-learn?); {_EXPORT}")
        for protocol in range(2, 6)
    ),
    (0, b"\x89HDF", f"an HDF5 file (Keras?); {_EXPORT}"),
    (0, b"GGUF", "a GGUF file, not an ONNX model"),
    (4, b"TFL3", f"a TensorFlow Lite model; {_EXPORT}"),
    (0, b"\x1f\x8b", "gzip data that holds no tar archive; upload the model itself, or a zip or tar"),
    *(
        (0, magic, f"{kind}, which is not taken; upload the model itself, or a zip or tar")
        for magic, kind in (
            (b"7z\xbc\xaf", "a 7z archive"),
            (b"Rar!", "a RAR archive"),
            (b"\x28\xb5\x2f\xfd", "zstd data"),
        )
    ),
    (0, b"PK", "a zip archive that is cut off or damaged"),
    (0, b"--", "a multipart form; send the file's bytes as the body, as 'curl -T FILE' does"),
    (0, b"<", "an HTML or XML page, not a model; was the download link a web page?"),
    (0, b"{", "JSON, not a model; send the file's bytes as the body, as 'curl -T FILE' does"),
)


def may_have_external_data(model: Path) -> bool:
    """A cheap test that saves parsing most models, which would hold all their weights in memory."""
    with model.open("rb") as file:
        if not model.stat().st_size:
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(_LOCATION_KEY) >= 0


def not_a_model(path: Path) -> InvalidError:
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        return InvalidError("the model file is empty")
    for offset, signature, description in _SIGNATURES:
        if head.startswith(signature, offset):
            return InvalidError(f"the file is {description}")
    if head.startswith(b"\x08"):
        return InvalidError(
            f"the file begins like an ONNX model but is cut off (truncated) or damaged at "
            f"{path.stat().st_size} bytes; with curl use -T or --data-binary, since -d drops line ends"
        )
    return InvalidError("the file is not an ONNX model, an .ort model, or a zip or tar archive")
