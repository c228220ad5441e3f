"""Results, advice and the report."""
