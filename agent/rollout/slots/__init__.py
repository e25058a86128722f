"""Grants and frees slots. A slot is permission for one host to be down."""
