"""Code that the DSL traces. Importing it imports the DSL."""
