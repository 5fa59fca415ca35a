"""A loaded model with its caches: ragged batches in, rows out."""
