"""Which hosts may be down now."""
