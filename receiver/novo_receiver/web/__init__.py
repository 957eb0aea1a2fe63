"""Thin Starlette endpoints."""
