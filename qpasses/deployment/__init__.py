"""Prove a model on the runtime that it ships on, and repair it where that fails.

probe      run a model there, and say what is wrong
sizes      the samples to run it on
noise      how far outputs are off, and the changes that make them comparable
placement  which nodes leave the GPU
regions    cut a part out of a model, to run on its own
localize   shrink a fault to the smallest region that shows it
repair     try that region's other forms, and go round again
verify     `verify --runtime`
"""
