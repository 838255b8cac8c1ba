"""Makes a new version from an existing one: adapted, with other weights, or quantized."""
