"""report.html, and the bounded summaries that it and summary.json are made from."""
