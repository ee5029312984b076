"""What pretraining predicts: one task to a file."""
