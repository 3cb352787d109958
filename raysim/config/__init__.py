"""The typed schema, YAML loading, overrides and presets."""
