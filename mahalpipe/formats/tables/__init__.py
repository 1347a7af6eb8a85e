"""Delta and Iceberg tables: what their logs say of the Parquet files that hold their rows."""
