"""Benchmarks and generators. Run each as `python -m tools.NAME`."""

import os

# Before any tool imports onnxruntime, whose telemetry is on by default. Children inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
