"""Python imports this at its start. It begins to record, and gives way to the usual module."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

if __name__ == "sitecustomize":
    recorder = import_module("_qpasses_recorder")
    if folder := os.environ.get(recorder.FOLDER_VARIABLE):
        recorder.start(folder)
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]  # noqa: PTH120
    if PathFinder.find_spec(__name__):
        own = sys.modules.pop(__name__)
        try:
            import_module(__name__)
        finally:
            sys.modules.setdefault(__name__, own)
