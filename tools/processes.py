"""Time a command as a whole process, and find the peak memory of its process tree."""

from __future__ import annotations

import compileall
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import qpasses
import qpasses_rules

QPASSES = (sys.executable, "-m", "qpasses")

_SAMPLE_SECONDS, _SAMPLES_PER_SCAN = 0.005, 10


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """The largest sum of resident sizes seen, so shared pages count once for each process."""
    status: int | None
    """None if the command was stopped at the time limit."""

    def __str__(self) -> str:
        if self.status:
            return f"exit {self.status}"
        more = ">" if self.status is None else ""
        return f"{more}{self.seconds:.2f} ({more}{self.megabytes:.0f})"


def compile_sources() -> None:
    """Give our code the cached bytecode that installed packages, such as the peers, have."""
    for package in (qpasses, qpasses_rules):
        compileall.compile_dir(package.__path__[0], quiet=1)


def installed(program: str) -> Path:
    return Path(sys.executable).with_name(program)


def measure(command: Sequence[object], limit: float, watch_memory: bool = True) -> Cost:
    """Run the command in an empty folder, which is where a relative OUT goes."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        process = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        peak, tree, samples = 0, [], 0
        while (status := process.poll()) is None and time.perf_counter() - started < limit:
            with suppress(psutil.Error):
                if watch_memory and samples % _SAMPLES_PER_SCAN == 0:
                    tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(map(_resident_bytes, tree)))
            samples += 1
            time.sleep(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - started
        if status is None:
            for member in (*process.children(recursive=True), process):
                member.kill()
            process.wait()
    return Cost(seconds, peak / 1e6, status)


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
