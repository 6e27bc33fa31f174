"""From a traced replay to an explanation: the birth, its cause, its origin, its sample."""
