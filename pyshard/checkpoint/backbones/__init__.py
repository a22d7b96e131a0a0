"""A backbone's stored weights: finding them, and matching them to a model's, with no framework."""
