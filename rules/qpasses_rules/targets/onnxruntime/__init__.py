"""The target for onnxruntime's CPU provider.

analysis    what its optimizer will fuse, and what its kernels lose
codes       keep a tensor in 8 bits for as long as possible
node_units  shape DQ, layer, Q so that it fuses if, and only if, that is right and quick
kernels     call the integer kernels outright, and feed them well
decoders    the head, the rotations and the cache of a model that makes a token at a time
floats      what is left between the integer layers
"""
