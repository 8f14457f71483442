"""The studies that join theory, models and figures. Each returns a result."""
