"""Samples of what a checkpoint writes, or fills in. A report runs this as another process."""
