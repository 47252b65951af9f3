"""Overrides for transformers' layers."""
