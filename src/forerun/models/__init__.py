"""One file for each family, over shared layers."""
