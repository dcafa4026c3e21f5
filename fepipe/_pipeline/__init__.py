"""The Pipeline: datasets in, batches out."""
