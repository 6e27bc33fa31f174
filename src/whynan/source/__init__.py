"""Read and edit the user's code. Nothing here imports torch."""
