"""Stored data: listing files and tables, and decoding each format."""
