"""Fine-tuning, on top of `transformers.Trainer`."""
