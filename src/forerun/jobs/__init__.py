"""Work on whole files and models."""
