"""What we know of transformers' modules."""
