"""The only part of the library that knows the internals of transformers."""
