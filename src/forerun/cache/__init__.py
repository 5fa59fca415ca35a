"""Bookkeeping for the state that sequences keep between steps."""
