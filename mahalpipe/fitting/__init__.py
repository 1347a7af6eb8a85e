"""From training rows to a model."""
