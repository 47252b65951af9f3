"""Images and their labels: finding, reading, resizing and drawing."""
