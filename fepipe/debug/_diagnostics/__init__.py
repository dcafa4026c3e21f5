"""Statistics of every tensor in a model. The functions, the text format and the reports follow nndiagnostics 0.1.9."""
