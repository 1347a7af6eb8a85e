"""A run: plan, fit, score and publish, in the one order that every interface follows."""
