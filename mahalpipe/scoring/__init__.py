"""From a model and a dataset to score files, and the tally of them."""
