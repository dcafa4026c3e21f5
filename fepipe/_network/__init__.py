"""The Network, and `build`, which makes its models."""
