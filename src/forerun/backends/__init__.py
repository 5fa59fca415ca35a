"""The operation vocabulary, and the back ends that run it."""
