"""What the stock datasets share: the table of sources, and the readers of their formats."""
