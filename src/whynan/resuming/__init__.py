"""From a fault back to training: save the job's state, name its good checkpoints, and start a job from either."""
