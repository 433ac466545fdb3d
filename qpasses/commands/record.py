"""`record`: keep a share of what a program feeds to onnxruntime."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qpasses.base.errors import OutputError, UsageError
from qpasses.base.options import StrPath
from qpasses.samples import recorder
from qpasses.samples.recorder.reservoir import MARKER, VERSION, Reservoir, write_json
from qpasses.samples.recording import check_version, is_recording, read_recording, reading


@contextmanager
def recording(samples: StrPath) -> Iterator[None]:
    """Record this process, and the Python processes that it starts, until the block ends."""
    with _inherited(samples) as folder, recorder.start(str(folder)):
        yield


def run_recorded(samples: StrPath, command: Sequence[str]) -> int:
    """Run the command, and give its exit code, which is negative if a signal ended it."""
    if not shutil.which(command[0]):
        raise UsageError(f"{command[0]} is no program; give a command, such as: python app.py")
    with _inherited(samples), ExitStack() as handlers:
        try:
            program = subprocess.Popen(command, close_fds=False)
        except OSError as error:
            raise UsageError(f"{command[0]} cannot be run: {error.strerror}") from error

        def forward(number: int, _: object) -> None:
            if number != signal.SIGINT or not _is_in_foreground():  # Else Ctrl-C reached it too.
                program.send_signal(number)

        for number in signal.Signals:
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP"):
                handlers.callback(signal.signal, number, signal.signal(number, forward))
        return program.wait()


def summary(samples: StrPath) -> list[str]:
    """Say what the recording holds, a line for each model."""
    if not (sessions := read_recording(Path(samples))):
        return [
            "nothing was recorded: the command made no onnxruntime session, or is not Python, "
            "or ignores PYTHONPATH, as under -I, -E or -S"
        ]
    lines = []
    for session in sessions:
        line = f"{session}: {len(session.samples)} samples"
        if linked := {name for steps in session.samples.values() for name in steps[-1].links}:
            line += f"; earlier outputs feed {len(linked)} of its inputs"
        if session.problem or not session.samples:
            line += f"; {session.why_unsampled}"
        lines.append(line)
    return lines


def _is_in_foreground() -> bool:
    if os.name == "nt":
        return True
    with suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


@contextmanager
def _inherited(samples: StrPath) -> Iterator[Path]:
    """Have each Python process that starts within the block record itself."""
    folder = Path(samples).absolute()
    with ExitStack() as stack:
        try:
            _open(folder)
            stack.callback(_merge, folder)
            site = stack.enter_context(
                tempfile.TemporaryDirectory(prefix=".", dir=folder, ignore_cleanup_errors=True)
            )
            package = Path(site, "_qpasses_recorder")
            package.mkdir()
            for module in Path(recorder.__file__).parent.glob("*.py"):
                home = site if module.stem == "sitecustomize" else package
                shutil.copyfile(module, Path(home, module.name))
        except OSError as error:
            raise OutputError(f"{samples}: {error.strerror}") from error
        path = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
        for name, value in {"PYTHONPATH": path, recorder.FOLDER_VARIABLE: str(folder)}.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        yield folder


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value


def _open(folder: Path) -> None:
    """Begin a recording, or add to one."""
    if os.pathsep in str(folder):
        raise UsageError(f"{folder}: PYTHONPATH cannot hold a {os.pathsep!r}; name another folder")
    if is_recording(folder):
        check_version(folder)
    elif folder.exists() and any(folder.iterdir()):
        raise OutputError(f"{folder} holds other files than a recording; name a new folder")
    else:
        write_json(folder / MARKER, {"version": VERSION})


def _merge(folder: Path) -> None:
    """Hold all processes and runs together to the bound that each has kept by itself."""
    with suppress(OSError, UsageError):  # A process that still runs may delete its own files.
        samples = {}
        for file in sorted(folder.glob("calls/*/*.json"), key=lambda file: file.name):
            with reading(file):
                samples[file] = json.loads(file.read_bytes())
        Reservoir().merge(samples)
