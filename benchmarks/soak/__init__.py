"""Every kind of traffic and of disturbance at once, with each answer checked. See docs/soak.md."""
