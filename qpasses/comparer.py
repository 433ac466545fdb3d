"""`compare`: how far one model is from another, and which layers are to blame."""

from qpasses.model.stored import ModelSource
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.verifier import Verification


def run(
    reference: ModelSource, candidate: ModelSource, options: Options, runtime: Runtime
) -> Verification:
    raise NotImplementedError
