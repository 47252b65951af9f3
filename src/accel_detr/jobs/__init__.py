"""The long-running work behind the commands."""
