"""Read CSV files as people really have them: bytes to records, records to a table, and cells to values."""
