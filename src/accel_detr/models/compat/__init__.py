"""What only transformers 4.55 and optimum-habana need."""
