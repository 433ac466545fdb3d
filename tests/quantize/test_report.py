import numpy as np

import qpasses
from tools.example_model import SIDE, float_model


def test_an_old_opset_is_raised_and_the_report_says_why():
    rng = np.random.default_rng(0)
    model = float_model(rng)
    model.opset_import[0].version = 11
    samples = [{"image": rng.normal(size=(1, 3, SIDE, SIDE)).astype(np.float32)} for _ in range(8)]
    report = qpasses.quantize(model, inputs=samples).report
    assert report["opset"][0] == {"from": 11, "to": 14, "reason": "quantizing needs it"}
    assert "deployed" not in report["validation"]  # It would be that of an inner step.
    assert report["after"]["integer_layers"] > 0
