"""systemd and OpenRC behind one interface, and readers that work out a service's command from its files."""
