"""Reading and drawing images."""
