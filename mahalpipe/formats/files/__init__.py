"""Finding files, and reading Parquet."""
