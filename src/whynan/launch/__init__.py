"""The parent process, which starts a job and waits for it. It never imports torch."""
