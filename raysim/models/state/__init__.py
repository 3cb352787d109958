"""What a model's Python can reach and change besides its weights."""
