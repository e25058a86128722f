"""Scenarios of the whole product: several Upgrades, an operator, and the rules that must hold between them."""
