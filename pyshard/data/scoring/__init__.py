"""Scores embeddings: pairs of images, templates, and searches of a gallery."""
