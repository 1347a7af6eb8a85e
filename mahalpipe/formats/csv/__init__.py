"""Text tables, converted once to Parquet."""
