"""Small applications, each with its models, its data and its own measure."""
