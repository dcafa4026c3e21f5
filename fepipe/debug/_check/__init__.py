"""Try a definition out, and find the bugs that raise no error."""
