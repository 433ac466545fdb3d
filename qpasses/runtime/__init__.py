"""The one way to run a graph: `Runtime.load(program, mode)`, in a child that a model may abort.

program    a stored graph as a dataflow, from which any piece can be cut
client     the parent's end; `process`, `messages` and `child` are the way to the other
session    a program that is loaded in some mode
reference  what makes onnxruntime compute what ONNX says, on any processor
executor   runs pieces, on onnx.reference where onnxruntime cannot
backends   a file for each runtime
"""
