"""The parts of `python -m tools.build_corpus`: inputs, sources of float models, and quantizers."""
