"""The parent's end: send a model and inputs, get outputs."""

from __future__ import annotations

import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self


class RunFailure(Exception):
    """onnxruntime refused the model or its inputs, or aborted."""


class Runtime:
    """Runs models with onnxruntime's optimizer off. The child starts on first use."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self, model: bytes, samples: Sequence[Mapping[str, Any]], folder: Path = Path()
    ) -> list[dict[str, Any]]:
        """Outputs by name for each sample. External data is found relative to `folder`."""
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert child.stdin is not None and child.stdout is not None
        try:
            pickle.dump((model, str(folder), samples), child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            reply: str | list[dict[str, Any]] = pickle.load(child.stdout)
        except (EOFError, OSError) as error:
            self.close()
            raise RunFailure("onnxruntime aborted") from error
        if isinstance(reply, str):
            raise RunFailure(reply)
        return reply

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._child = None
