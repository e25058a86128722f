"""Changes the host's files, and compares them with what the Host's spec asks for."""
