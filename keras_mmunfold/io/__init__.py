"""File formats, atomic writes, file discovery and array adapters."""
