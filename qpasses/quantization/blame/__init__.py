"""What `compare` is made of: pair two models, find what each layer adds, and weigh its harm."""
