"""What a real plant asks of a controller. A policy is only a callable here."""
