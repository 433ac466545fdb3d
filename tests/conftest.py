"""Turn telemetry off before any test imports a runtime, and offer to emulate another processor."""

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would slow other workers.


def pytest_addoption(parser):
    parser.addoption(
        "--other-cpu",
        action="store_true",
        help="run onnxruntime under qemu-user, on an x86 that saturates only if this one does not",
    )


def pytest_configure(config):
    if config.getoption("--other-cpu"):
        from qpasses.runtime import process
        from qpasses.runtime.client import Runtime
        from qpasses.runtime.session import saturates

        with Runtime() as own:
            # qemu has no VNNI, but kernels without AVX2 add their pairs in 32 bits too.
            process.LAUNCHER[:] = [
                "qemu-x86_64",
                "-cpu",
                "Nehalem" if saturates(own) else "Haswell",
            ]
            with Runtime() as other:
                assert saturates(other) != saturates(own)
