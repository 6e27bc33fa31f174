"""What passes between the launcher and the processes that it watches."""
