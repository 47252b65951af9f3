"""Top-level forwards for the families whose own upload, read or waste something with no child to replace.

Each is written once for both transformers versions, and calls the stock children.
"""
