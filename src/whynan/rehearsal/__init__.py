"""Run the user's code so that no file of theirs changes: its writes go to a layer, and a fence stops the rest."""
