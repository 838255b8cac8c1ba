"""The kinds of candidate. Every module here defines `KIND`, a `kind.Kind`, and is found without a list."""
