"""The passes over the data, and the one sequence of them that every interface runs."""
