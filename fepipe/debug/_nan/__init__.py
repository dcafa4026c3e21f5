"""Find where a value stopped being finite."""
