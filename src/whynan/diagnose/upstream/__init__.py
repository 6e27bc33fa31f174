"""How the guilty operand came to be what it was, and the lines that chose its settings."""
