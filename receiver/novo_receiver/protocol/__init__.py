"""Novo's wire format. Nothing here does I/O."""
