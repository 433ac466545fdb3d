"""Prove a model on the runtime that it ships on.

probe       run a model there, and say what is wrong
comparable  the changes that make two runtimes' outputs comparable
placement   which nodes leave the GPU
regions     cut a part out of a model, to run on its own
localize    shrink a fault to the smallest region that shows it
"""
