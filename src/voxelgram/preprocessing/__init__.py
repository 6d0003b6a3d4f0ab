"""From scanner space to template space, a subject at a time."""
