"""A fitted model: what it holds, how it scores arrays, and how it is stored."""
