"""`whynan doctor`: check this machine's kernels against a reference."""
