"""How a model instance is changed and run. It knows no family, and does not import transformers."""
