"""Turn a report's edits into changed files, and judge the losses of a run that has them. Nothing here needs torch."""
