"""The incident folder on disk. Nothing here imports torch, so an incident opens on any machine."""
