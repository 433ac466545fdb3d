"""Turn telemetry off before any test imports a runtime, and offer to emulate another processor."""

import os
import re

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would slow other workers.

KERNELS = re.compile(
    r"(?s)Integer|NBits|QAttention|QGemm|QLinear[CM]|LSTM|int8.*(Conv|Gemm|MatMul)"
)


def pytest_addoption(parser):
    parser.addoption(
        "--other-cpu",
        action="store_true",
        help="run onnxruntime under qemu-user, on an x86 that saturates only if this one does not",
    )


def pytest_collection_modifyitems(config, items):
    """Emulation is slow, so it is for the cases with a kernel on which processors differ."""

    def may_differ(item):
        case = getattr(item, "callspec", None) and item.callspec.params.get("case")
        return not case or KERNELS.search(f"{case.graph} {case.after}")

    if config.getoption("--other-cpu"):
        items[:] = filter(may_differ, items)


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
