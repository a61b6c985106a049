"""User-facing reports on a model: `explain` and `lint`."""
