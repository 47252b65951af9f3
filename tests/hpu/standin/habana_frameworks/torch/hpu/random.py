"""GaudiTrainer imports this."""
