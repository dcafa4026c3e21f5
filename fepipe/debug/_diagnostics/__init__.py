"""Statistics of every tensor in a model, in the text format of nndiagnostics. docs/diagnostics.md describes them."""
