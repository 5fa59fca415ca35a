"""Finding, reading, quantising and writing weights."""
