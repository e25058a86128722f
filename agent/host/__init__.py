"""The half that runs everywhere and touches only its own host."""
