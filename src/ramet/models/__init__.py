"""The models' maths, and how their checkpoints are found and read."""
