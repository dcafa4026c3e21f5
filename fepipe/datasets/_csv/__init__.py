"""Read CSV files: bytes to text, text to rows, rows to a table, and cells to values."""
