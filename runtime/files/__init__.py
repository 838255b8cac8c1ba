"""The server's working folder, and archives. For the supervisor and sandboxes."""
