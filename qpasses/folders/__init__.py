"""A folder in, a folder out: what each graph of it is given, and the run over them all."""
