"""Loading a checkpoint, following its processor, reading its boxes out, and changing its classes."""
