"""What one host does around its switch."""
