"""The other optimizers, each with its default settings."""

from __future__ import annotations

import hashlib
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

CACHE = Path.home() / ".cache" / "qpasses-peers"

_SCRIPTS = {
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(source)[0], output)",
    "onnxslim": "import onnxslim; onnxslim.slim(source, output)",
    "onnxscript": "import onnx_ir as ir, onnxscript.optimizer as o; "
    "ir.save(o.optimize(ir.load(source)), output)",
}
PEERS = tuple(_SCRIPTS)


def command(peer: str, source: Path, output: Path) -> list[str]:
    """A process that optimizes a file through the peer's Python API."""
    script = f"import sys; _, source, output = sys.argv; {_SCRIPTS[peer]}"
    return [sys.executable, "-c", script, str(source), str(output)]


def output_of(peer: str, source: Path) -> Path | None:
    """The peer's result, made once and kept; None if the peer fails on the model."""
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    output = CACHE / f"{source.stem}-{digest}-{peer}-{version(peer)}.onnx"
    failed, partial = output.with_suffix(".failed"), output.with_suffix(".partial.onnx")
    if not output.exists() and not failed.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        run = subprocess.run(command(peer, source, partial), capture_output=True, check=False)
        if run.returncode == 0 and partial.exists():
            partial.replace(output)
        else:
            failed.write_bytes(run.stderr)
    return output if output.exists() else None
