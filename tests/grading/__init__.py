"""Grade whynan on whole scripts whose truth is known. `tests/cases/README.md` describes their form."""
