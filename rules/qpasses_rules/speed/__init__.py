"""Rules that make a model quicker on onnxruntime's CPU provider, by what they work on.

codes    keep a tensor in 8 bits for as long as possible
units    shape DQ, layer, Q so that onnxruntime fuses it if, and only if, that is right and quick
kernels  call the integer kernels outright, and feed them well
floats   what is left between the integer layers
"""
