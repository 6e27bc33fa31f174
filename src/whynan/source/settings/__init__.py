"""Follow a value of the script's back to where its user chose it: a flag, a configuration file or a default."""
