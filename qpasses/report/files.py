"""`--report`: JSON, or a page if the name ends in .html."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from qpasses.base.errors import OutputError


def check_writable(path: Path) -> None:
    """Find out before the work, and before a model is moved into place."""
    try:
        with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise _unwritable(path, error) from error


def write(path: Path, report: dict[str, Any]) -> None:
    if path.suffix.lower() in (".html", ".htm"):
        from qpasses.report.page.document import render

        text = render(report)
    else:
        text = json.dumps(report, indent=2) + "\n"
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> OutputError:
    return OutputError(f"{path}: the report cannot be written: {error.strerror}")
