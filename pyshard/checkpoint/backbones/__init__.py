"""Finds a backbone's stored weights, recognises its network, and translates between trainers."""
