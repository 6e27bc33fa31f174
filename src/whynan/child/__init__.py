"""Inside a watched process: start watching, follow the launcher's plan, and end as plain Python would."""
