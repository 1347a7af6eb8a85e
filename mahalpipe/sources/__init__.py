"""From files and in-memory tables to batches of features, keys and carried columns."""
