"""What `compare` is made of: find the error that each layer adds, its cause and its harm."""
