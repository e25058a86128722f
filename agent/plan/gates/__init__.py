"""What must hold before a host goes down."""
