"""Show that a candidate computes what the original does."""
