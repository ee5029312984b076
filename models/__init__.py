"""Arrays in, arrays out: no files, no text, no training."""
