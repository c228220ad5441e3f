"""Whatever picks real actions."""
