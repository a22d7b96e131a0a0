"""Runs a model on images, to score it or to write its embeddings."""
