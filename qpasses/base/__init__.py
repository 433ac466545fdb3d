"""What every part shares: errors, options, progress, text, threads and array types."""
