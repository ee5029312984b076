"""The operations that users call, one to a file."""
