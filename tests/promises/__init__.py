"""What whynan promises its users, tested from outside: by commands, their output and the files that they leave."""
