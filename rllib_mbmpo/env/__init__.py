"""Everything that touches a user's env."""
