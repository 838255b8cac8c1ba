"""The pool: sends each request to a device, and owns it until it is answered."""
