"""Version numbers, each with what it governs."""

VERSION = "0.2.0"

# Raise when any result can change in its last bit: cached moments and scores are then redone.
NUMERICS = 2

# Raise, and add a migration, when model.json or the manifest changes shape.
FORMAT_VERSION = 2
