"""Planning the playlists of a gaze study, and recording its sessions."""
