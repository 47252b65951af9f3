"""Video files, cameras and streams."""
