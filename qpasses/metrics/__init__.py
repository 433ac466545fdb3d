"""How far apart two values are.

elements  element by element, each at its own scale: what a rewrite is held to
outputs   over a model's outputs and many samples: what quantization is held to
measure   which metrics each output gets, given the model's `heads`

A `metric` has a file: classes, decisions, detections, parts. List a new one in `measure`.
"""
