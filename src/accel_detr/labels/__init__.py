"""Labelled data sets: what they hold, where their files lie, and a reader for each format."""
