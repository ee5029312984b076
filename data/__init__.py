"""Text in, NumPy out. Nothing here imports JAX."""
