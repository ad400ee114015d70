"""The `mmunfold` command."""
