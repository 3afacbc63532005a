"""Carries a forked child's state into a new interpreter. `snapshot` says what is carried, and `pickler` how."""
