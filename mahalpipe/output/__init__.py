"""The output folder: who owns it, what it holds, and how it changes safely."""
