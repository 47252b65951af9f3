"""Pictures, video and URLs: finding, reading, resizing and drawing."""
