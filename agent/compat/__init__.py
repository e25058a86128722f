"""Keeps released imports working. The product itself uses nothing here but the finder."""
