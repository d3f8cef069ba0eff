"""Where a fact lives, and when each hop happens."""
