"""What each subcommand does, once cli/ has parsed its arguments."""
