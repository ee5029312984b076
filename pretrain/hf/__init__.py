"""Hugging Face folders: one two-way table of weight names for each family."""
