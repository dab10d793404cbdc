"""The gate that saves a pre-image before each change, and who made the change."""
