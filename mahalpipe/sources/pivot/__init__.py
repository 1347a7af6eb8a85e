"""Long rows of time, tag and value, as one column per tag."""
