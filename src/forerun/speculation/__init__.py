"""Drafters: each guesses the next tokens, for the target to verify in one pass."""
